import { ticksBetween } from "../format";

/** Maps values to heights. It turns logarithmic when a straight one would flatten most of them. */
export interface Scale {
  logarithmic: boolean;
  heightOf: (value: number) => number;
  low: number;
  high: number;
  /** Values. */
  ticks: number[];
}

function padded(low: number, high: number): { low: number; high: number } {
  const margin = 0.08 * (high - low || Math.abs(high) || 1);
  return { low: low - margin, high: high + margin };
}

/** One tick alone gives no scale. */
function enoughTicks(low: number, high: number, count: number, least?: number): number[] {
  const tries = [1, 1.5, 2.5].map((factor) => ticksBetween(low, high, factor * count, least));
  return tries.find((ticks) => ticks.length > 1) ?? tries[0] ?? [];
}

export function scaleFor(values: number[], ticks: number): Scale {
  const [least, most] = values.length > 0 ? [Math.min(...values), Math.max(...values)] : [0, 1];
  const sizes = values.map(Math.abs).filter((size) => size > 0);
  sizes.sort((a, b) => a - b);
  const [usual = 1, largest = 1] = [sizes[sizes.length >> (least > 0 ? 2 : 1)], sizes.at(-1)];
  if (largest < 50 * usual && largest < 1e100) {
    // uPlot wants numbers of ordinary size.
    const range = padded(least / largest, most / largest);
    const inside = least === most ? [most] : enoughTicks(range.low * largest, range.high * largest, ticks);
    return { logarithmic: false, heightOf: (value) => value / largest, ...range, ticks: inside };
  }
  // With zeros or both signs, it is straight within one unit of zero.
  const unit = Math.floor(Math.log10(usual)) - 1;
  const heightOf = (value: number): number => {
    const decades = Math.log10(Math.abs(value)) - unit;
    return least > 0 ? decades : Math.sign(value) * (decades > 0 ? decades + 1 : 10 ** decades);
  };
  const valueAt = (height: number): number =>
    least > 0 ? 10 ** (height + unit) : Math.sign(height) * 10 ** (Math.abs(height) - 1 + unit);
  const range = padded(heightOf(least), heightOf(most));
  const inside = enoughTicks(range.low, range.high, ticks, 1).map(valueAt).filter(Number.isFinite);
  return { logarithmic: true, heightOf, ...range, ticks: inside };
}
