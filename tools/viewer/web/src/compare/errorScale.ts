import { ticksBetween } from "../format";

const LANE = 18;
const MARGIN = 8;

/** A logarithmic axis has no place for zero or infinity, so each has a lane of its own beyond an end. */
export interface ErrorScale {
  /** In pixels from the top. */
  yOf: (error: number) => number;
  ticks: { y: number; label: string }[];
  lanes: { top: number; height: number; label: string; kind: "zero" | "not-finite" }[];
}

export function errorScaleFor(errors: number[], height: number): ErrorScale {
  const decades = errors.filter((error) => error > 0 && error < Infinity).map(Math.log10);
  const lanes: ErrorScale["lanes"] = [];
  const odd = [errors.includes(Infinity) && "Inf", errors.some(Number.isNaN) && "NaN"].filter(Boolean);
  if (odd.length > 0) lanes.push({ top: 0, height: LANE, label: odd.join(", "), kind: "not-finite" });
  if (errors.includes(0)) lanes.push({ top: height - LANE, height: LANE, label: "exactly 0", kind: "zero" });
  const top = MARGIN + (odd.length > 0 ? LANE : 0);
  const bottom = height - MARGIN - (errors.includes(0) ? LANE : 0);
  const low = Math.floor(Math.min(...decades));
  const high = Math.max(Math.ceil(Math.max(...decades)), low + 1);
  const yOfDecade = (decade: number): number => bottom - ((decade - low) / (high - low)) * (bottom - top);
  const ticks = decades.length > 0 ? ticksBetween(low, high, (bottom - top) / 20, 1) : [];
  return {
    yOf: (error) => (error === 0 ? height - LANE / 2 : error < Infinity ? yOfDecade(Math.log10(error)) : LANE / 2),
    ticks: ticks.map((decade) => ({ y: yOfDecade(decade), label: decade === 0 ? "1" : `1e${decade}` })),
    lanes,
  };
}
