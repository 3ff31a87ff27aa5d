// Numbers as people read them.

export const INFINITE = 1e308; // JSON's stand-in for infinity.
export const OUTCOMES = { error: "✗", warning: "!", incomplete: "?", ok: "✓" };
export const SIGNS = { added: "+", removed: "−", changed: "~" };

export function error(value) {
  if (value >= INFINITE) return "∞";
  return value ? value.toExponential(1) : "0";
}

export function seconds(value) {
  if (value >= 1) return `${value.toFixed(1)} s`;
  return value >= 1e-3 ? `${Math.round(value * 1e3)} ms` : `${Math.round(value * 1e6)} µs`;
}

function scaled(value, base, units) {
  const fits = units.findIndex((_, power) => value < 999.5 * base ** power);
  const power = fits < 0 ? units.length - 1 : fits;
  return `${Number((value / base ** power).toPrecision(3))} ${units[power]}`;
}

export function bytes(value) {
  return scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
}

export function flops(value) {
  return scaled(value, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"]);
}

export function count(value) {
  return value.toLocaleString("en-US");
}

export const FLOAT16_MAX = 65504;

export function range(value) {
  if (value >= INFINITE) return "NaN or ∞";
  return value >= 1e5 || (value && value < 1e-3) ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

export const MEASURES = { error, time: seconds, memory: bytes, flops, range };
