// Numbers as people read them.

export const INFINITE = 1e308; // JSON's stand-in for infinity.
export const SIGNS = { added: "+", removed: "−", changed: "~" };

export function number(value) {
  if (value >= INFINITE) return "∞";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e5) ? value.toExponential(2) : String(value);
}

export function error(value) {
  if (value >= INFINITE) return "∞";
  return value ? value.toExponential(1) : "0";
}

export function seconds(value) {
  if (value >= 1) return `${value.toFixed(1)} s`;
  return value >= 1e-3 ? `${Math.round(value * 1e3)} ms` : `${Math.round(value * 1e6)} µs`;
}

export function bytes(value) {
  const power = Math.min(3, Math.floor(Math.log2(value || 1) / 10));
  return `${Number((value / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export function count(value) {
  return value.toLocaleString("en-US");
}

export const MEASURES = { error, time: seconds, memory: bytes };
