import type { JSX } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Entries } from "../answers";
import { clamp, formatCount, formatNumber } from "../format";
import { handleKey, useKeys } from "../keys";
import { Badges } from "../parts/bits";
import { useSize } from "../parts/canvas";
import { pathsAround, textOf, unfolded, type Row } from "./tree";

const ROW_HEIGHT = 24;
const SPARE_ROWS = 12;
const MOST_HEIGHT = 15_000_000; // Browsers cut taller elements short. Beyond it, the scroll bar moves faster.

function Cells({ entries, row, hit }: { entries: Entries; row: Row; hit: boolean }): JSX.Element {
  const [call = 0, largest = null] = [entries.call[row.entry], entries.largest[row.entry]];
  return (
    <>
      <span class="name" title={entries.name[row.entry]}>
        {row.label}
        {call > 0 && <span class="muted"> #{call}</span>}
      </span>
      {hit && <span class="badge hit">hit</span>}
      <Badges flags={row.flags} />
      <span class="type">{textOf(entries, "type", row.entry) || textOf(entries, "kind", row.entry)}</span>
      <span class="shape">{textOf(entries, "shape", row.entry)}</span>
      <span class="largest">{largest !== null && formatNumber(largest, 3)}</span>
    </>
  );
}

/** Only the rows in sight exist. */
export function OpTree(props: {
  entries: Entries;
  rows: Row[];
  selected: number | undefined;
  hits: ReadonlySet<number>;
  onSelect: (entry: number) => void;
}): JSX.Element {
  const { entries, rows, selected } = props;
  const [folded, setFolded] = useState<ReadonlySet<string>>(new Set());
  const [group, setGroup] = useState<Row | null>(null); // The cursor, while it is on no entry.
  const [scrolled, setScrolled] = useState(0);
  const scroller = useRef<HTMLDivElement | null>(null);
  const { height } = useSize(scroller);
  const shown = useMemo(() => unfolded(rows, folded), [rows, folded]);
  const cursor = useMemo(
    () => shown.findIndex((row) => (group ? row === group : row.path === undefined && row.entry === selected)),
    [shown, group, selected],
  );
  const fullHeight = shown.length * ROW_HEIGHT;
  const speed = fullHeight > MOST_HEIGHT ? (fullHeight - height) / (MOST_HEIGHT - height) : 1;

  useLayoutEffect(() => {
    setGroup(null);
    setFolded((old) => {
      const around = old.size > 0 && selected !== undefined ? pathsAround(rows, selected) : [];
      return around.some((path) => old.has(path)) ? new Set([...old].filter((path) => !around.includes(path))) : old;
    });
  }, [rows, selected]);

  useLayoutEffect(() => {
    const element = scroller.current;
    if (!element || cursor < 0 || height === 0) return;
    const [top, now] = [cursor * ROW_HEIGHT, element.scrollTop * speed];
    const nearest = clamp(now, top + 2 * ROW_HEIGHT - height, top - ROW_HEIGHT);
    element.scrollTop = (Math.abs(nearest - now) > 3 * ROW_HEIGHT ? top - height / 2 : nearest) / speed;
    setScrolled(element.scrollTop);
  }, [cursor, height, speed]);

  const pick = (row: Row | undefined): void => {
    if (!row) return;
    setGroup(row.path === undefined ? null : row);
    if (row.path === undefined) props.onSelect(row.entry);
  };
  const fold = (row: Row, on: boolean): void => {
    const others = [...folded].filter((path) => path !== row.path);
    setFolded(new Set(on && row.path !== undefined ? [...others, row.path] : others));
  };
  const isOpen = (row: Row): boolean | undefined => (row.path === undefined ? undefined : !folded.has(row.path));
  const move = (by: number) => (): void => pick(shown[clamp(cursor + by, 0, shown.length - 1)]);
  const moveToEntry = (by: number) => (): void => {
    let at = cursor + by;
    while (shown[at]?.path !== undefined) at += by;
    pick(shown[at]);
  };
  const here = shown[cursor];
  const page = Math.floor(height / ROW_HEIGHT) - 1;
  const arrows = {
    ArrowDown: move(1),
    ArrowUp: move(-1),
    ArrowRight: () => here && fold(here, false),
    ArrowLeft: () => {
      if (here && isOpen(here)) fold(here, true);
      else pick(shown.findLast((row, i) => i < cursor && row.depth < (here?.depth ?? 0)));
    },
  };
  useKeys({ ...arrows, j: moveToEntry(1), k: moveToEntry(-1) });
  const paging = { PageDown: move(page), PageUp: move(-page), Home: move(-Infinity), End: move(Infinity) };

  const first = Math.max(Math.floor((scrolled * speed) / ROW_HEIGHT) - SPARE_ROWS, 0);
  const inSight = shown.slice(first, first + Math.ceil(height / ROW_HEIGHT) + 2 * SPARE_ROWS);
  return (
    <div
      class="tree"
      ref={scroller}
      role="tree"
      aria-label="Ops in order"
      aria-activedescendant={here && `row-${cursor}`}
      tabIndex={0}
      onScroll={(event) => setScrolled(event.currentTarget.scrollTop)}
      onKeyDown={(event) => handleKey(event, paging)}
    >
      <div class="rows" style={{ height: `${Math.min(fullHeight, MOST_HEIGHT)}px` }}>
        <div style={{ transform: `translateY(${first * ROW_HEIGHT - scrolled * (speed - 1)}px)` }}>
          {inSight.map((row, i) => (
            <div
              key={i}
              id={`row-${first + i}`}
              class="row"
              role="treeitem"
              aria-level={row.depth + 1}
              aria-expanded={isOpen(row)}
              aria-selected={first + i === cursor}
              style={{ paddingLeft: `${8 + 14 * Math.min(row.depth, 12)}px` }}
              onClick={() => {
                pick(row);
                if (row.path !== undefined) fold(row, isOpen(row) === true);
              }}
            >
              {row.path === undefined ? (
                <Cells entries={entries} row={row} hit={props.hits.has(row.entry)} />
              ) : (
                <>
                  <span class="name">{row.label}</span>
                  <span class="muted">{formatCount(row.size)}</span>
                  {!isOpen(row) && <Badges flags={row.flags} />}
                </>
              )}
            </div>
          ))}
        </div>
      </div>
    </div>
  );
}
