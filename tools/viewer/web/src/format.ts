import type { Real, Span, StepNumber } from "./answers";

export function toNumber(value: Real): number {
  return typeof value === "number" ? value : { nan: NaN, inf: Infinity, "-inf": -Infinity }[value];
}

export function formatNumber(value: Real | null | undefined, digits = 4): string {
  if (value === null || value === undefined) return "–";
  const number = toNumber(value);
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "NaN" : number > 0 ? "+Inf" : "-Inf";
  const size = Math.abs(number);
  if (size === 0 || (size < 1e6 && Number.isInteger(number))) return String(number);
  if (size >= 1e-3 && size < 1e6) return String(Number(number.toPrecision(digits)));
  return number.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

export function formatCount(count: number): string {
  return count.toLocaleString("en-US");
}

export function counted(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatStep(step: StepNumber): string {
  return step === "initial" ? "initial state" : `step ${step}`;
}

export function formatSpan({ first, last }: Span): string {
  return first === last ? `step ${first}` : `steps ${first}–${last}`;
}

/** The server's messages are clauses. */
export function sentence(text: string): string {
  const trimmed = text.trim();
  return (
    trimmed.replace(/^[a-z]+ /, (word) => word.charAt(0).toUpperCase() + word.slice(1)) +
    (/[.?]$/.test(trimmed) ? "" : ".")
  );
}

export function clamp(value: number, low: number, high: number): number {
  return Math.max(low, Math.min(high, value));
}

/** Round numbers between the two, at most about `count` of them. */
export function ticksBetween(low: number, high: number, count: number, least = 0): number[] {
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  if (!(gap > 0 && Number.isFinite(gap))) return [low];
  const first = Math.ceil(low / gap);
  return Array.from({ length: clamp(Math.floor(high / gap) - first + 1, 0, 2 * count) }, (_, i) => (first + i) * gap);
}
