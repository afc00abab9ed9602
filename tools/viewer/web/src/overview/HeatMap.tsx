import type { JSX } from "preact";
import { useCallback, useMemo, useState } from "preact/hooks";
import { Flag, type Heat } from "../answers";
import { clamp, formatNumber, formatSpan } from "../format";
import { handleKey } from "../keys";
import { Badges, Tail } from "../parts/bits";
import { fractionsOf, useCanvas, type Draw } from "../parts/canvas";
import { go, link, linkHere } from "../route";
import { useSession } from "../session";
import { color, shading } from "../theme";
import { columnOf, percent, spanOfColumn, useAxis, type Axis } from "../time/StepAxis";
import { absoluteLevels, relativeLevels, type Levels } from "./levels";

const LABEL_HEIGHT = 13;
const ALARMS = Flag.nan | Flag.inf;

interface Cell {
  row: number;
  column: number;
}

function painter(heat: Heat, levels: Levels, axis: Axis, counts: boolean): Draw {
  return (context, { width, height }) => {
    const shade = shading();
    const [nan, inf, muted, page] = [color("nan"), color("inf"), color("muted"), color("page")];
    const edges = Array.from({ length: heat.columns.count + 1 }, (_, column) =>
      Math.round(width * axis.fractionOf(heat.columns.first + column * heat.columns.width)),
    );
    const rowHeight = height / heat.rows.length;
    const gap = rowHeight >= 9 * devicePixelRatio ? 1 : 0;
    heat.rows.forEach((row, r) => {
      const top = Math.round(r * rowHeight);
      const tall = Math.round((r + 1) * rowHeight) - top - gap;
      context.fillStyle = page;
      context.fillRect(0, top + tall, width, gap);
      const fill = (column: number, style: string, from = 0, share = 1, least = 1): void => {
        const [left = 0, right = 0] = [edges[column], edges[column + 1]];
        context.fillStyle = style;
        context.fillRect(left, top + Math.floor(from * tall), Math.max(right - left, least), Math.ceil(share * tall));
      };
      row.flags.forEach((flags, column) => {
        const value = row.values[column] ?? null;
        if (!(flags & Flag.absent)) fill(column, shade(value === null ? 0 : levels.of(value, row)));
        if (flags & Flag.partial) fill(column, muted, 0.88, 0.12);
      });
      // These come last, and are never too thin to see. An Inf leaves the shade visible, because masks are full of it.
      row.flags.forEach((flags, column) => {
        if (flags & Flag.nan) fill(column, nan, 0, counts ? 0.5 : 1, 3);
        else if (flags & Flag.inf) fill(column, inf, 0, 0.5, 3);
      });
    });
  };
}

function linkOf(heat: Heat, { row, column }: Cell, ofAll: number | null | undefined): string | undefined {
  const index = heat.rows[row]?.tensors[column] ?? -1;
  const tensor = heat.tensors[index];
  return tensor && link("step", { step: heat.rows[row]?.steps[column], tensor, rank: heat.ranks?.[index] ?? ofAll });
}

function Tooltip({ heat, cell }: { heat: Heat; cell: Cell }): JSX.Element | null {
  const axis = useAxis();
  const row = heat.rows[cell.row];
  if (!row) return null;
  const span = spanOfColumn(heat.columns, cell.column);
  const [left, right] = [clamp(axis.fractionOf(span.first), 0, 1), clamp(axis.fractionOf(span.last + 1), 0, 1)];
  const [value = null, flags = 0] = [row.values[cell.column], row.flags[cell.column]];
  const tensor = heat.tensors[row.tensors[cell.column] ?? -1];
  const top = percent(cell.row / heat.rows.length);
  return (
    <>
      <span
        class="cursor"
        style={{ left: percent(left), width: percent(right - left), top, height: percent(1 / heat.rows.length) }}
      />
      <div
        class="tooltip"
        role="status"
        style={left + right > 1 ? { right: percent(1 - left), top } : { left: percent(right), top }}
      >
        <b>{row.label}</b>
        <span class="muted">{formatSpan(span)}</span>
        <span>
          {value !== null && formatNumber(value)}
          {value !== null &&
            Boolean(row.baseline) &&
            ` (×${formatNumber(value / (row.baseline ?? 1), 2)} the start)`}{" "}
          <Badges flags={flags} />
        </span>
        {tensor && (
          <span class="muted">
            in {tensor}, step {row.steps[cell.column]}
          </span>
        )}
      </div>
    </>
  );
}

function Legend({ levels, heat }: { levels: Levels; heat: Heat }): JSX.Element {
  const { run } = useSession();
  const has = (flag: number): boolean => heat.rows.some((row) => row.flags.some((flags) => flags & flag));
  return (
    <p class="legend">
      <span>
        {levels.ends[0]} <i class={levels.from < 0 ? "ramp both" : "ramp"} /> {levels.ends[1]}
      </span>
      {(
        [
          [Flag.inf, "inf", "Inf"],
          [Flag.nan, "nan", "NaN"],
          [Flag.partial, "partial", "partly recorded"],
          [Flag.absent, "absent", "not recorded"],
        ] as const
      ).map(
        ([flag, style, text]) =>
          has(flag) && (
            <span key={style}>
              <i class={`swatch ${style}`} /> {text}
            </span>
          ),
      )}
      {heat.columns.width > 1 && <span>each column is the extreme of {heat.columns.width} steps</span>}
      {run.every > 1 && <span>one step in {run.every} is recorded</span>}
    </p>
  );
}

export function HeatMap(props: {
  name: string;
  heat: Heat;
  /** Of all its tensors, unless its rows are ranks. */
  rank?: number | null;
  scale: "relative" | "absolute" | "counts";
  mostHeight: number;
  linkOfRow: (row: number) => string | undefined;
}): JSX.Element {
  const { heat, scale } = props;
  const axis = useAxis();
  const levels = useMemo(() => (scale === "relative" ? relativeLevels(heat) : absoluteLevels(heat)), [heat, scale]);
  const canvas = useCanvas(useMemo(() => painter(heat, levels, axis, scale === "counts"), [heat, levels, axis, scale]));
  const [cell, setCell] = useState<Cell | null>(null);
  const rowHeight = clamp(Math.floor(props.mostHeight / heat.rows.length), 3, props.mostHeight > 700 ? 32 : 22);
  const labelEvery = Math.ceil(LABEL_HEIGHT / rowHeight);

  const inside = useCallback(
    (row: number, column: number): Cell => ({
      row: clamp(row, 0, heat.rows.length - 1),
      column: clamp(column, 0, heat.columns.count - 1),
    }),
    [heat],
  );
  const cellAt = (event: MouseEvent): Cell => {
    const { x, y } = fractionsOf(event);
    return inside(Math.floor(y * heat.rows.length), columnOf(heat.columns, axis.stepAt(x)));
  };
  const open = (picked: Cell | null): void => {
    if (!picked) return;
    // With both, a roll-up does not know which came first.
    const both = ((heat.rows[picked.row]?.flags[picked.column] ?? 0) & ALARMS) === ALARMS;
    const span = spanOfColumn(heat.columns, picked.column);
    const zooms = both && span.first < span.last && span.last - span.first < axis.last - axis.first;
    const href = zooms ? linkHere({ ...span }) : linkOf(heat, picked, props.rank);
    if (href) go(href);
  };
  const move = (rows: number, columns: number) => (): void =>
    setCell(cell ? inside(cell.row + rows, cell.column + columns) : inside(0, columns === Infinity ? columns : 0));
  const keys = {
    ArrowUp: move(-1, 0),
    ArrowDown: move(1, 0),
    ArrowLeft: move(0, -1),
    ArrowRight: move(0, 1),
    PageUp: move(0, -20),
    PageDown: move(0, 20),
    Home: move(0, -Infinity),
    End: move(0, Infinity),
    Enter: () => open(cell),
  };

  return (
    <div class="track heat">
      <div class="row-names">
        {heat.rows.map((row, i) => {
          const href = props.linkOfRow(i);
          const style = { top: `${(i + 0.5) * rowHeight}px` };
          return (
            i % labelEvery === 0 && (
              <a key={i} href={href} style={style}>
                <Tail text={row.label} />
              </a>
            )
          );
        })}
      </div>
      <div>
        <div class="cells" style={{ height: `${rowHeight * heat.rows.length}px` }}>
          <canvas
            ref={canvas}
            tabIndex={0}
            role="application"
            aria-label={`${props.name} by steps. Arrow keys move, and Enter opens the step`}
            data-columns={`${heat.columns.first} ${heat.columns.width} ${heat.columns.count}`}
            onPointerMove={(event) => setCell(cellAt(event))}
            onPointerLeave={() => setCell(null)}
            onBlur={() => setCell(null)}
            onClick={(event) => open(cellAt(event))}
            onKeyDown={(event) => handleKey(event, keys)}
          />
          {cell && <Tooltip heat={heat} cell={inside(cell.row, cell.column)} />}
        </div>
        <Legend levels={levels} heat={heat} />
      </div>
    </div>
  );
}
