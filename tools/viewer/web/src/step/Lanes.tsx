import type { JSX } from "preact";
import { useCallback, useMemo } from "preact/hooks";
import { Flag, type Entries } from "../answers";
import { fractionsOf, useCanvas, type Draw } from "../parts/canvas";
import { color } from "../theme";
import { percent } from "../time/StepAxis";
import { textOf } from "./tree";

const MOST_LANES = 8;
const LANE_HEIGHT = 16;

/** The whole step from left to right, with a lane for each stream. Each op is as wide as the others. */
export function Lanes(props: {
  entries: Entries;
  selected: number | undefined;
  onSelect: (entry: number) => void;
}): JSX.Element {
  const { entries } = props;
  const count = entries.name.length;
  const streams = useMemo(() => [...new Set(entries.stream)].sort((a, b) => a - b), [entries]);
  const lanes = Math.min(streams.length, MOST_LANES);
  const laneOf = useCallback(
    (entry: number): number => Math.min(streams.indexOf(entries.stream[entry] ?? -1), MOST_LANES - 1),
    [entries, streams],
  );
  const draw: Draw = useCallback(
    (context, { width, height }) => {
      const [each, tall] = [width / count, height / lanes];
      const paint = (style: string, wanted: (entry: number) => boolean, share: number, least: number): void => {
        const painted = new Array<number>(lanes).fill(-1);
        context.fillStyle = color(style);
        for (let entry = 0; entry < count; entry++) {
          if (!wanted(entry)) continue;
          const [left, lane] = [Math.floor(entry * each), laneOf(entry)];
          const wide = Math.max(Math.floor((entry + 1) * each) - left - (each > 5 ? 1 : 0), least);
          if (painted[lane] !== left) context.fillRect(left, lane * tall, wide, share * (tall - 2));
          painted[lane] = left;
        }
      };
      for (const phase of new Set(entries.phase))
        paint(entries.texts[phase] ?? "", (entry) => entries.phase[entry] === phase, 1, 1);
      paint("page", (entry) => ((entries.flags[entry] ?? 0) & Flag.absent) !== 0, 0.8, 1);
      paint("inf", (entry) => ((entries.flags[entry] ?? 0) & Flag.inf) !== 0, 0.5, 2);
      paint("nan", (entry) => ((entries.flags[entry] ?? 0) & Flag.nan) !== 0, 0.5, 2);
    },
    [entries, count, lanes, laneOf],
  );
  const canvas = useCanvas(draw);

  const pick = (event: MouseEvent): void => {
    const { x, y } = fractionsOf(event);
    const [near, lane] = [Math.floor(x * count), Math.floor(y * lanes)];
    for (let distance = 0; distance < count; distance++) {
      const found = [near + distance, near - distance].find((at) => at >= 0 && at < count && laneOf(at) === lane);
      if (found === undefined) continue;
      props.onSelect(found);
      return;
    }
  };
  const nameOf = (stream: number, lane: number): string =>
    lane === MOST_LANES - 1 && streams.length > MOST_LANES
      ? "other streams"
      : stream >= 0
        ? `stream ${stream}`
        : lanes > 1
          ? "no stream"
          : "in order";
  return (
    <div class="lanes">
      <div>
        {streams.slice(0, lanes).map((stream, lane) => (
          <div key={stream}>{nameOf(stream, lane)}</div>
        ))}
      </div>
      <div style={{ height: `${lanes * LANE_HEIGHT}px` }}>
        <canvas ref={canvas} role="img" aria-label="The step's ops by stream, coloured by phase" onClick={pick} />
        {props.selected !== undefined && (
          <span
            class="marked"
            title={textOf(entries, "phase", props.selected)}
            style={{ left: percent((props.selected + 0.5) / count) }}
          />
        )}
      </div>
    </div>
  );
}
