import type { JSX } from "preact";
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import uPlot from "uplot";
import { Flag, type Columns, type Series } from "../answers";
import { formatNumber, formatSpan } from "../format";
import { Badges, Tail } from "../parts/bits";
import { fractionsOf, useSize } from "../parts/canvas";
import { useSession } from "../session";
import { color } from "../theme";
import { scaleFor } from "./scale";
import { columnOf, percent, spanOfColumn, useAxis, usePointedStep } from "./StepAxis";

/** A line, or if its two edges differ a band. */
export interface Curve {
  label: string;
  color: string;
  low: (number | null)[];
  high: (number | null)[];
  dashed?: boolean;
}

export function rangeOf(series: Series, label = "", tone = "curve"): Curve {
  return { label, color: tone, low: series.min, high: series.max };
}

function Readout({ curves, column }: { curves: Curve[]; column: number }): JSX.Element {
  return (
    <>
      {curves.map(({ label, color: tone, low, high, dashed }) => (
        <span key={label}>
          {label && <i class={`key ${dashed ? "dashed" : ""}`} style={{ color: `var(--${tone})` }} />}
          {label} <b>{low[column] !== null && formatNumber(low[column])}</b>
          {low[column] !== high[column] && (
            <>
              {" to "}
              <b>{formatNumber(high[column])}</b>
            </>
          )}
        </span>
      ))}
    </>
  );
}

/** Runs of columns with NaN or Inf. */
function Alarms({ columns, flags }: { columns: Columns; flags: number[] }): JSX.Element {
  const axis = useAxis();
  const kinds = flags.map((flag) => (flag & Flag.nan ? "nan" : flag & Flag.inf ? "inf" : ""));
  return (
    <>
      {kinds.map((kind, column) => {
        if (!kind || kinds[column - 1] === kind) return null;
        let end = column;
        while (kinds[end] === kind) end++;
        const [from, to] = [column, end].map((edge) => axis.fractionOf(columns.first + edge * columns.width));
        const style = { left: percent(from ?? 0), width: percent((to ?? 0) - (from ?? 0)) };
        return <span key={column} class={`alarm ${kind}`} style={style} />;
      })}
    </>
  );
}

export function Chart(props: {
  title: string;
  href?: string;
  columns: Columns;
  /** The same array, as long as nothing changes. */
  curves: Curve[];
  flags: number[];
  height: number;
  /** A step to point out, which the heading tells of unless the pointer is elsewhere. */
  marked?: number;
  onPick?: (column: number) => void;
}): JSX.Element {
  const { columns, curves, height } = props;
  const { theme } = useSession();
  const axis = useAxis();
  const holder = useRef<HTMLDivElement | null>(null);
  const { width } = useSize(holder);
  const scale = useMemo(() => {
    const values = curves.flatMap((curve) => [...curve.low, ...curve.high]).filter((value) => value !== null);
    return scaleFor(values, height / 26);
  }, [curves, height]);

  useLayoutEffect(() => {
    if (!holder.current || width === 0) return undefined;
    const middles = Array.from({ length: columns.count }, (_, column) => {
      const span = spanOfColumn(columns, column);
      return axis.fractionOf((Math.max(span.first, axis.first) + Math.min(span.last, axis.last) + 1) / 2);
    });
    const edges = curves.flatMap((curve) => [curve.high, curve.low].map((values) => ({ curve, values })));
    const plot = new uPlot(
      {
        width,
        height,
        padding: [0, 0, 0, 0],
        legend: { show: false },
        cursor: { show: false },
        axes: [{ show: false }, { show: false }],
        scales: { x: { time: false, range: [0, 1] }, y: { range: [scale.low, scale.high] } },
        series: [
          {},
          ...edges.map(({ curve }) => ({
            stroke: color(curve.color),
            width: 1.5,
            dash: curve.dashed ? [5, 4] : undefined,
            points: { size: 4, fill: color(curve.color), show: true, filter: pointsToShow },
          })),
        ],
        bands: curves.map((curve, i) => ({ series: [2 * i + 1, 2 * i + 2], fill: `${color(curve.color)}26` })),
      },
      [middles, ...edges.map(({ values }) => values.map((value) => (value === null ? null : scale.heightOf(value))))],
      holder.current,
    );
    return () => plot.destroy();
  }, [axis, columns, curves, height, scale, theme, width]);

  const step = usePointedStep() ?? props.marked;
  const column = step === undefined ? columns.count - 1 : columnOf(columns, step);
  const top = (value: number): string => percent((scale.high - scale.heightOf(value)) / (scale.high - scale.low));
  return (
    <div class="track chart">
      <div class="track-name">
        {props.href ? (
          <a href={props.href}>
            <Tail text={props.title} />
          </a>
        ) : (
          <Tail text={props.title} />
        )}
        {scale.logarithmic && <small>log scale</small>}
      </div>
      <div>
        <p class="readout">
          {column >= 0 && column < columns.count && (
            <>
              <span>{formatSpan(spanOfColumn(columns, column))}</span>
              <Readout curves={curves} column={column} />
              <Badges flags={props.flags[column] ?? 0} />
            </>
          )}
        </p>
        <div
          class={`plot ${props.onPick ? "pickable" : ""}`}
          role="img"
          aria-label={`${props.title} by step`}
          style={{ height: `${height}px` }}
          onClick={(event) => props.onPick?.(columnOf(columns, axis.stepAt(fractionsOf(event).x)))}
        >
          {scale.ticks.map((value) => (
            <span key={value} class="tick" style={{ top: top(value) }} data-label={formatNumber(value, 6)} />
          ))}
          <div class="clipped">
            <Alarms columns={columns} flags={props.flags} />
            {props.marked !== undefined && (
              <span class="marked" style={{ left: percent(axis.fractionOf(props.marked + 0.5)) }} />
            )}
          </div>
          <div class="clipped" ref={holder} />
        </div>
      </div>
    </div>
  );
}

/** All of a few, and of many those that no line reaches. */
function pointsToShow(plot: uPlot, series: number): number[] {
  const values = Array.from(plot.data[series] ?? []);
  const alone = (i: number): boolean => (values[i - 1] ?? null) === null && (values[i + 1] ?? null) === null;
  return values.flatMap((value, i) => (value !== null && (values.length <= 40 || alone(i)) ? [i] : []));
}
