// What is selected and shown, and the moves between such states. Every panel reads this.

export const GONE = "-"; // Starts the id of a node that the shown stage no longer has.

const MOST_PRINTED = 20_000;

export class Store {
  state = {
    stage: 0,
    node: null, // An id: a name in this stage, or GONE and a name in the stage compared with.
    anchor: null, // The node last chosen, which the selection follows from stage to stage.
    tab: "graph",
    around: null, // The centre of the neighbourhood view, or null for the module view.
    lostCentre: false, // The neighbourhood view gave way because this stage lacks its node.
    reach: 2,
    opened: null, // Ids of the unfolded groups, or null for the overview.
    reveal: null,
    centred: 0, // Counts the moves that should bring the selection to the middle.
    overlay: "",
    diffAs: "both", // The form in which the Diff tab shows a change.
    base: null, // The stage to compare with, or null for the one before.
    finding: 0,
    site: null, // Of that finding, the one last selected.
    expanded: false, // Whether the banner tells all.
    inspects: false, // Whether the inspector is open, in a window too narrow to keep it open.
    asked: null, // The stage and node of which "Why not?" was asked.
    requested: {}, // How often each slow job, such as "fixes 0", was asked for on this pipeline.
    timed: false, // Whether times were asked for. Each stage then gets a run of its own.
    old: null, // The earlier name of the selected node, if it was picked in the earlier graph.
    running: null, // The action that the kernel is carrying out.
    printed: "", // By the passes, during the last action.
    problem: null,
  };
  #listeners = [];
  #answers = new Map();
  #work = 0;
  #published = "";
  #moves = 0;
  #wanted = null; // The finding and site to show once the run on their input has come.

  constructor(source, overview, onBusy) {
    Object.assign(this, { source, overview, onBusy, live: source.live });
    this.state.timed = !source.live;
  }

  get stage() {
    return this.overview.stages[this.state.stage];
  }

  /** The site that the banner tells of. */
  get site() {
    const { sites = [] } = this.overview.findings[this.state.finding] ?? {};
    return sites.includes(this.state.site) ? this.state.site : (sites[0] ?? null);
  }

  canEdit(name) {
    return this.live && this.overview.passes.some((pass) => pass.name === name && pass.editable);
  }

  /** The stage compared with, in the tabs that let one choose it. */
  get base() {
    return ["diff", "nodes"].includes(this.state.tab) ? this.state.base : null;
  }

  /** The stage and name of the selected node. A removed one lies in the stage compared with. */
  get selected() {
    const { node, stage, old } = this.state;
    if (node === null) return null;
    const earlier = node.startsWith(GONE) ? node.slice(1) : old;
    return earlier ? { stage: this.base ?? stage - 1, name: earlier } : { stage, name: node };
  }

  subscribe(listener) {
    this.#listeners.push(listener);
  }

  set(patch) {
    const before = this.base;
    Object.assign(this.state, patch);
    if (this.base !== before && this.state.node?.startsWith(GONE)) this.state.node = null;
    if (this.base !== before || this.state.tab !== "diff") this.state.old = null;
    this.#followSite();
    // Python is told of the stage in the list, which lacks a node that was removed.
    const node = this.state.node?.startsWith(GONE) ? null : this.state.node;
    const selection = { stage: this.stage.name, node };
    if (JSON.stringify(selection) !== this.#published) {
      this.#published = JSON.stringify(selection);
      this.source.publish(selection);
    }
    for (const listener of this.#listeners) listener();
  }

  /** Selecting a site of a finding selects that finding. */
  #followSite() {
    const { stage, node, finding } = this.state;
    const { findings } = this.overview;
    const isAt = (found) => found?.stage === stage && found.sites.includes(node);
    const index = isAt(findings[finding]) ? finding : findings.findIndex(isAt);
    if (index >= 0) Object.assign(this.state, { finding: index, site: node });
  }

  ask(kind, parameters) {
    const given = Object.entries(parameters).filter(([, value]) => (value ?? null) !== null);
    const key = JSON.stringify([kind, given]);
    if (!this.#answers.has(key)) {
      const answers = this.#answers;
      const answer = this.source.ask(kind, Object.fromEntries(given));
      answers.set(key, answer);
      answer.catch(() => answers.delete(key));
    }
    return this.#answers.get(key);
  }

  async track(promise) {
    this.onBusy(++this.#work > 0);
    try {
      return await promise;
    } finally {
      this.onBusy(--this.#work > 0);
    }
  }

  /**
   * A function of a key and a fetch. It draws once for each new key, and drops late answers.
   * Until it has drawn, a `pane` that shows another stage, or another `subject`, says that it waits.
   */
  loader(draw, fail, pane = null, subject = () => null) {
    let [current, shown] = [null, null];
    return (parts, fetch) => {
      const key = JSON.stringify([this.overview.revision, parts]);
      if (key === current?.key) return;
      const mine = (current = { key });
      const wanted = JSON.stringify([this.overview.revision, this.state.stage, subject()]);
      pane?.toggleAttribute("data-waiting", wanted !== shown);
      const ifCurrent = (handle) => (result) => {
        if (mine !== current) return;
        shown = wanted;
        pane?.removeAttribute("data-waiting");
        handle(result);
      };
      this.track(fetch().then(ifCurrent(draw), ifCurrent(fail)));
    };
  }

  select(node, patch = {}) {
    this.#moves++;
    this.state.lostCentre = false;
    Object.assign(this.state, { old: null }, patch, { node });
    this.set({ anchor: this.selected });
  }

  /** Select a node that may be out of sight, and bring it into view. */
  show(name, patch = {}) {
    const around = this.state.around === null && this.live ? null : name;
    this.select(name, { around, reveal: name, centred: this.state.centred + 1, ...patch });
  }

  /** Go to a finding, in the run that shows it. */
  showFinding(index, site) {
    const { id, input } = this.overview.findings[index];
    if (input === this.overview.input || this.state.running) return this.#focus(index, site);
    this.#wanted = { id, site };
    this.act("view", input === null ? {} : { input });
  }

  #focus(index, site) {
    const { stage, node } = this.overview.findings[index];
    const name = site ?? node;
    const view = { around: name, reach: 2, tab: "graph", base: null };
    this.show(name, { stage, finding: index, site: name, ...view });
  }

  /** Start a slow job for a finding, and show the tab where its result will appear. */
  request(job, finding) {
    const key = `${job} ${finding}`;
    const requested = { ...this.state.requested, [key]: (this.state.requested[key] ?? 0) + 1 };
    this.set({ requested, finding, tab: "fix" });
  }

  /** Open on the finding that a selection names, if it names one. */
  open(selection) {
    const stage = this.overview.stages.findIndex(({ name }) => name === selection.stage);
    if (stage < 0) return;
    const isNamed = (finding) =>
      finding.stage === stage &&
      (finding.node === selection.node || finding.sites.includes(selection.node));
    const finding = this.overview.findings.findIndex(isNamed);
    if (finding >= 0) this.#focus(finding, selection.node);
    else if (selection.node) this.show(selection.node, { stage, base: null });
    else this.select(null, { stage, base: null, around: null, reveal: null });
  }

  setSelection({ stage, node }) {
    if (JSON.stringify({ stage, node }) !== this.#published) this.open({ stage, node });
  }

  /** Go to a stage. The selected node stays selected, under the name that it has there. */
  goTo(stage, patch = {}) {
    if (!this.overview.stages[stage]) return;
    const move = ++this.#moves;
    const { anchor } = this.state;
    const arrive = (node) => move === this.#moves && this.#arrive(stage, node, patch);
    if (!anchor) return arrive(null);
    if (this.state.running) this.#arrive(stage, null, patch); // The answer would be long in coming.
    const followed = this.ask("node", anchor).then(({ trail }) => trail[stage]);
    this.track(followed.catch(() => null).then(arrive));
  }

  #arrive(stage, node, patch = {}) {
    const { findings } = this.overview;
    const isHere = (found) => found?.stage === stage;
    const finding = isHere(findings[this.state.finding])
      ? this.state.finding
      : findings.findIndex(isHere);
    if (!node && finding >= 0 && (patch.tab ?? this.state.tab) === "graph")
      return this.#focus(finding);
    const isLocal = this.state.around !== null || this.state.lostCentre;
    const around = isLocal ? node : null;
    Object.assign(this.state, { lostCentre: isLocal && !node, old: null });
    const chosen = finding >= 0 ? { finding } : {};
    const opened = this.live ? this.state.opened : null;
    this.set({ stage, node, around, opened, reveal: node, base: null, ...chosen, ...patch });
  }

  /** The pipeline, the input or the lowering has changed, and Python says what is selected. */
  setOverview(overview, selection) {
    const identity = ({ headline, input, chooser }) => [headline, input, chooser?.chosen].join();
    const isOtherRun = identity(overview) !== identity(this.overview);
    const isOtherModel = overview.chooser?.chosen !== this.overview.chooser?.chosen;
    const stage = Math.max(
      0,
      overview.stages.findIndex(({ name }) => name === selection.stage),
    );
    const { node } = selection;
    this.overview = overview;
    this.#answers = new Map();
    this.#published = JSON.stringify({ stage: selection.stage, node });
    this.#moves++;
    const anchor = node && { stage, name: node };
    Object.assign(this.state, { stage, node: null, anchor, base: null, finding: 0, requested: {} });
    Object.assign(this.state, { asked: null, site: null });
    if (isOtherModel) Object.assign(this.state, { around: null, lostCentre: false, opened: null });
    if (isOtherModel) this.state.centred++;
    const [verdict] = overview.outcome === "error" ? overview.findings : [];
    const [wanted, site] = [this.#wanted?.id, this.#wanted?.site];
    const finding = overview.findings.findIndex(({ id }) => id === wanted);
    this.#wanted = null;
    if (finding >= 0) this.#focus(finding, site);
    else if (isOtherRun && verdict?.stage === stage && verdict.node === node) this.#focus(0);
    else this.#arrive(stage, node);
  }

  /** Have the kernel change the pipeline. The new overview arrives by `setOverview`. */
  async act(action, parameters = {}) {
    if (this.state.running) return;
    this.set({ running: action, problem: null, printed: "" });
    const print = (text) => this.set({ printed: (this.state.printed + text).slice(-MOST_PRINTED) });
    const outcome = this.source.ask(action, parameters, print).then(
      (answer) => void (answer?.printed && print(answer.printed)),
      (error) => error.message,
    );
    await this.track(outcome.then((problem = null) => this.set({ running: null, problem })));
  }
}
