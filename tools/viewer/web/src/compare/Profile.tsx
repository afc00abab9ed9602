import type { JSX } from "preact";
import { useMemo, useRef, useState } from "preact/hooks";
import type { Layer } from "../answers";
import { clamp, counted, formatNumber, toNumber } from "../format";
import { handleKey } from "../keys";
import { Tail } from "../parts/bits";
import { fractionsOf, useSize } from "../parts/canvas";
import { percent } from "../time/StepAxis";
import { errorScaleFor } from "./errorScale";
import { SIDES, titleOf } from "./sides";

const HEIGHT = 170;
const [LETTER_WIDTH, MOST_LETTERS] = [7, 32];
const CURVES = [
  { key: "error", label: "the runs' own dtypes", style: "own" },
  { key: "float64_error", label: "float64", style: "float64" },
] as const;
type Curve = (typeof CURVES)[number];

function Key({ curve }: { curve: Curve }): JSX.Element {
  return <i class={`key ${curve.style}`} />;
}

/** A layer without a number breaks the line. */
function Line({ ys, spacing, style }: { ys: (number | null)[]; spacing: number; style: string }): JSX.Element {
  const x = (layer: number): number => (layer + 0.5) * spacing;
  const radius = clamp(spacing / 4, 0.8, 3) * (style === "own" ? 1.5 : 1);
  const path = ys.map((y, i) => (y === null ? "" : `${(ys[i - 1] ?? null) === null ? "M" : "L"}${x(i)} ${y}`));
  return (
    <g class={style}>
      <path d={path.join("")} />
      {ys.map((y, i) => y !== null && <circle key={i} cx={x(i)} cy={y} r={radius} />)}
    </g>
  );
}

function Tooltip({ layer, at }: { layer: Layer; at: number }): JSX.Element {
  const renamed = SIDES.filter((side) => layer[side].tensor !== layer.name);
  return (
    <div class="tooltip" role="status" style={at > 0.5 ? { right: percent(1 - at) } : { left: percent(at) }}>
      <b>{layer.name}</b>
      {renamed.map((side) => (
        <span key={side} class="muted">
          in {titleOf(side)}: {layer[side].tensor}
        </span>
      ))}
      {CURVES.map(
        (curve) =>
          layer[curve.key] !== null && (
            <span key={curve.key}>
              <Key curve={curve} />
              {formatNumber(layer[curve.key], 2)} in {curve.label}
            </span>
          ),
      )}
    </div>
  );
}

/** As many as fit, each under its layer. */
function Names({ layers, width }: { layers: Layer[]; width: number }): JSX.Element {
  const room = LETTER_WIDTH * (Math.min(Math.max(...layers.map(({ name }) => name.length)), MOST_LETTERS) + 3);
  const every = Math.ceil((layers.length * room) / Math.max(width, room));
  const share = (count: number): string => percent(count / layers.length);
  const half = (every - 1) / 2;
  return (
    <div class="layer-names" aria-hidden>
      {layers.map(
        (layer, i) =>
          i % every === Math.ceil(half) &&
          i + half < layers.length && (
            <span key={i} style={{ left: share(i - half), width: share(every) }}>
              <Tail text={layer.name} />
            </span>
          ),
      )}
    </div>
  );
}

/** How far apart the runs are after each layer. `jump` and `chosen` are indices of layers. */
export function Profile(props: {
  layers: Layer[];
  jump: number | null;
  chosen: number | null;
  onPick: (layer: Layer) => void;
}): JSX.Element {
  const { layers, jump, chosen } = props;
  const plot = useRef<HTMLDivElement | null>(null);
  const { width } = useSize(plot);
  const [pointed, setPointed] = useState<number | null>(null);
  const { curves, scale, lines } = useMemo(() => {
    const curves = CURVES.filter(({ key }) => layers.some((layer) => layer[key] !== null));
    const errors = curves.map(({ key }) => layers.map(({ [key]: error }) => (error === null ? null : toNumber(error))));
    const scale = errorScaleFor(
      errors.flat().filter((error) => error !== null),
      HEIGHT,
    );
    const lines = curves.map(({ style }, i) => {
      const ys = (errors[i] ?? []).map((error) => (error === null ? null : scale.yOf(error)));
      return <Line key={style} ys={ys} spacing={width / layers.length} style={style} />;
    });
    return { curves, scale, lines };
  }, [layers, width]);

  const inside = (index: number): number => clamp(index, 0, layers.length - 1);
  const indexAt = (event: MouseEvent): number => inside(Math.floor(fractionsOf(event).x * layers.length));
  const middleOf = (index: number): number => (index + 0.5) / layers.length;
  const open = (index: number | null): void => {
    const layer = layers[index ?? -1];
    if (layer) props.onPick(layer);
  };
  const start = chosen ?? jump ?? 0;
  const move = (by: number) => (): void => setPointed((index) => inside((index ?? start) + by));
  const keys = {
    ArrowLeft: move(-1),
    ArrowRight: move(1),
    PageUp: move(-20),
    PageDown: move(20),
    Home: move(-Infinity),
    End: move(Infinity),
    Enter: () => open(pointed),
  };
  const band = (index: number | null, style: string): JSX.Element | false =>
    index !== null && (
      <span
        class={`band ${style}`}
        style={{ left: percent(middleOf(index)), width: `min(${percent(1 / layers.length)}, 28px)` }}
      />
    );
  const [jumped, shown] = [layers[jump ?? -1], layers[pointed ?? -1]];

  return (
    <section class="profile" aria-label="Profile">
      <div class="toolbar">
        <h2>
          Error by layer <span class="muted">{counted(layers.length, "layer")}, relative, on a log scale</span>
        </h2>
        <p class="legend end">
          {curves.map((curve) => (
            <span key={curve.key}>
              <Key curve={curve} />
              in {curve.label}
            </span>
          ))}
        </p>
      </div>
      <div
        ref={plot}
        class="plot pickable"
        style={{ height: `${HEIGHT}px` }}
        tabIndex={0}
        role="application"
        aria-label="Error by layer. Arrow keys move, and Enter opens the layer's tensors"
        onPointerMove={(event) => setPointed(indexAt(event))}
        onPointerLeave={() => setPointed(null)}
        onFocus={() => setPointed((index) => index ?? start)}
        onBlur={() => setPointed(null)}
        onClick={(event) => open(indexAt(event))}
        onKeyDown={(event) => handleKey(event, keys)}
      >
        {scale.lanes.map(({ top, height, label, kind }) => (
          <span
            key={kind}
            class={`off-scale ${kind}`}
            style={{ top: `${top}px`, height: `${height}px` }}
            data-label={label}
          />
        ))}
        {scale.ticks.map(({ y, label }) => (
          <span key={label} class="tick" style={{ top: `${y}px` }} data-label={label} />
        ))}
        {band(chosen, "chosen")}
        {shown && band(pointed, "pointed")}
        {jump !== null && jumped && (
          <span class={`jump ${middleOf(jump) > 0.5 ? "late" : ""}`} style={{ left: percent(middleOf(jump)) }}>
            <b>jump at {jumped.name}</b>
          </span>
        )}
        <svg>{lines}</svg>
        {pointed !== null && shown && <Tooltip layer={shown} at={middleOf(pointed)} />}
      </div>
      <Names layers={layers} width={width} />
    </section>
  );
}
