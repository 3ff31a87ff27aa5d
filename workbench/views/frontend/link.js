// anywidget and a lone HTML file each take one module, so the files arrive as text and are linked
// here. Each becomes a blob, and its imports point at the blobs of the others.
function link(sources, entry) {
  const urls = new Map();
  function urlOf(name) {
    if (!urls.has(name)) {
      const code = name.endsWith(".css")
        ? `export default ${JSON.stringify(sources[name])};`
        : sources[name].replace(/from "\.\/([\w.]+)";/g, (_, other) => `from "${urlOf(other)}";`);
      urls.set(name, URL.createObjectURL(new Blob([code], { type: "text/javascript" })));
    }
    return urls.get(name);
  }
  return urlOf(entry);
}
