import type { Heat, HeatRow } from "../answers";
import { clamp, formatNumber } from "../format";

/** How a heat map's values become shades. */
export interface Levels {
  /** From -1 to 1. */
  of: (value: number, row: HeatRow) => number;
  /** The level at which the legend begins, and its two ends in words. */
  from: number;
  ends: [string, string];
}

const LEAST_DECADES = 2; // So that noise stays pale.
const MOST_DECADES = 6;

/** Each value against how its row begins, so that layers of any size show when they change. */
export function relativeLevels(heat: Heat): Levels {
  const decadesOf = (value: number, { baseline }: HeatRow): number =>
    baseline === null || value === baseline ? 0 : Math.log10(value / baseline);
  let widest = LEAST_DECADES;
  for (const row of heat.rows) {
    for (const value of row.values) if (value) widest = Math.max(widest, Math.abs(decadesOf(value, row)));
  }
  const decades = Math.min(Math.ceil(widest), MOST_DECADES);
  const factor = formatNumber(10 ** decades);
  // The first decade gets the most contrast, because that is where trouble begins.
  const squeeze = (x: number): number => Math.sign(x) * (Math.log1p(Math.abs(x)) / Math.log1p(decades));
  return { of: (value, row) => squeeze(decadesOf(value, row)), from: -1, ends: [`÷${factor}`, `×${factor}`] };
}

export function absoluteLevels(heat: Heat): Levels {
  let [least, most] = [Infinity, 0];
  for (const row of heat.rows) {
    for (const value of row.values) if (value) [least, most] = [Math.min(least, value), Math.max(most, value)];
  }
  const [low, high] = [Math.log10(least), Math.log10(most)];
  return {
    of: (value) =>
      value > 0 ? 0.1 + 0.9 * (high > low ? clamp((Math.log10(value) - low) / (high - low), 0, 1) : 1) : 0,
    from: 0,
    ends: [formatNumber(most > least ? least : 0, 2), formatNumber(most, 2)],
  };
}
