// Tracks that share an axis of steps, which is zoomed and moved as one. The URL has `first` and `last`.
import { createContext, type ComponentChildren, type JSX } from "preact";
import { useContext, useMemo, useRef, useState } from "preact/hooks";
import type { Columns, Span } from "../answers";
import { clamp, formatSpan, ticksBetween } from "../format";
import { useKeys } from "../keys";
import { useSize } from "../parts/canvas";
import { adjust, go, linkHere, numberIn, type Parameters } from "../route";
import { useSession } from "../session";

const LEAST_DRAG = 5;

export interface Axis extends Span {
  /** From 0 at the start of the first step to 1 at the end of the last. */
  fractionOf: (step: number) => number;
  stepAt: (fraction: number) => number;
}

const AxisContext = createContext<Axis>({ first: 0, last: 0, fractionOf: () => 0, stepAt: () => 0 });
const PointerContext = createContext<number | null>(null);

export const useAxis = (): Axis => useContext(AxisContext);
/** The step under the pointer. */
export const usePointedStep = (): number | null => useContext(PointerContext);

export const percent = (fraction: number): string => `${100 * fraction}%`;

export function columnOf(columns: Columns, step: number): number {
  return Math.floor((step - columns.first) / columns.width);
}

export function spanOfColumn(columns: Columns, column: number): Span {
  const first = columns.first + column * columns.width;
  return { first, last: first + columns.width - 1 };
}

export function useZoomParameters(): Parameters {
  const { parameters } = useSession();
  return { first: numberIn(parameters, "first"), last: numberIn(parameters, "last") };
}

function useZoom(whole: Span): { axis: Axis; show: (first: number, count: number, change?: typeof adjust) => void } {
  const { parameters } = useSession();
  const first = clamp(numberIn(parameters, "first") ?? whole.first, whole.first, whole.last);
  const last = clamp(numberIn(parameters, "last") ?? whole.last, first, whole.last);
  const axis = useMemo((): Axis => {
    const count = last - first + 1;
    return {
      first,
      last,
      fractionOf: (step) => (step - first) / count,
      stepAt: (fraction) => clamp(first + Math.floor(fraction * count), first, last),
    };
  }, [first, last]);
  const show = (from: number, steps: number, change = adjust): void => {
    const count = clamp(Math.round(steps), 1, whole.last - whole.first + 1);
    const start = clamp(Math.round(from), whole.first, whole.last - count + 1);
    // Without an end, it follows a live run.
    change({ first: start > whole.first && start, last: start + count <= whole.last && start + count - 1 });
  };
  return { axis, show };
}

export function StepAxis(props: {
  whole: Span;
  controls?: ComponentChildren;
  children: ComponentChildren;
}): JSX.Element {
  const { axis, show } = useZoom(props.whole);
  const ruler = useRef<HTMLDivElement | null>(null);
  const { width } = useSize(ruler);
  const [pointer, setPointer] = useState<number | null>(null);
  const [dragFrom, setDragFrom] = useState<number | null>(null);
  const dragged = useRef(false);
  const count = axis.last - axis.first + 1;
  const zoomed = axis.first > props.whole.first || axis.last < props.whole.last;

  const fractionAt = (event: MouseEvent): number =>
    (event.clientX - (ruler.current?.getBoundingClientRect().left ?? 0)) / width;
  const zoom = (factor: number, around = 0.5): void => {
    const steps = factor > 1 ? Math.ceil(count * factor) : Math.floor(count * factor);
    show(axis.first + around * (count - Math.max(steps, 1)), steps);
  };
  const pan = (share: number): void => show(axis.first + Math.sign(share) * Math.ceil(Math.abs(share) * count), count);
  const zoomIn = (): void => zoom(1 / 2, pointer ?? 0.5);
  const reset = (): void => show(props.whole.first, Infinity);
  useKeys({ "+": zoomIn, "=": zoomIn, "-": () => zoom(2), "0": reset, ",": () => pan(-0.25), ".": () => pan(0.25) });

  const onPointerMove = (event: PointerEvent): void => {
    const at = fractionAt(event);
    setPointer(dragFrom !== null ? clamp(at, 0, 1) : at >= 0 && at <= 1 ? at : null);
    if (dragFrom === null || Math.abs(at - dragFrom) * width < LEAST_DRAG) return;
    dragged.current = true;
    (event.currentTarget as Element).setPointerCapture(event.pointerId);
  };
  const onPointerUp = (event: PointerEvent): void => {
    setDragFrom(null);
    if (dragFrom === null || !dragged.current) return;
    const [a, b] = [axis.stepAt(dragFrom), axis.stepAt(fractionAt(event))];
    show(Math.min(a, b), Math.abs(a - b) + 1, (changes) => go(linkHere(changes)));
  };
  const onWheel = (event: WheelEvent): void => {
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!event.ctrlKey && !event.metaKey && !(sideways && zoomed)) return;
    event.preventDefault();
    if (sideways) pan(event.deltaX / width);
    else zoom(2 ** clamp(event.deltaY / 100, -1, 1), clamp(fractionAt(event), 0, 1));
  };

  return (
    <section class="step-axis" data-first={axis.first} data-last={axis.last}>
      <div class="toolbar">
        {props.controls}
        <div class="group end">
          <span class="muted">{zoomed ? formatSpan(axis) : "Drag to zoom"}</span>
          <button aria-label="Zoom out" title="Zoom out  -" disabled={!zoomed} onClick={() => zoom(2)}>
            −
          </button>
          <button aria-label="Zoom in" title="Zoom in  +" disabled={count === 1} onClick={() => zoom(1 / 2)}>
            +
          </button>
          <button title="All steps  0" disabled={!zoomed} onClick={reset}>
            All
          </button>
        </div>
      </div>
      <div
        class="tracks"
        onPointerDown={(event) => {
          dragged.current = false;
          if (event.button === 0 && fractionAt(event) >= 0) setDragFrom(fractionAt(event));
        }}
        onPointerMove={onPointerMove}
        onPointerUp={onPointerUp}
        onPointerCancel={() => setDragFrom(null)}
        onPointerLeave={() => setPointer(null)}
        onWheel={onWheel}
      >
        <div class="track ruler-track">
          <span class="track-name">step</span>
          <div class="ruler" ref={ruler}>
            {ticksBetween(axis.first, axis.last, Math.max(width / 110, 2), 1).map((step) => (
              <span key={step} style={{ left: percent(axis.fractionOf(step + 0.5)) }}>
                {step}
              </span>
            ))}
          </div>
        </div>
        <AxisContext.Provider value={axis}>
          <PointerContext.Provider value={pointer === null ? null : axis.stepAt(pointer)}>
            {props.children}
          </PointerContext.Provider>
        </AxisContext.Provider>
        {pointer !== null && (
          <div class="overlay">
            <div
              class="brush"
              style={{
                left: percent(Math.min(pointer, dragFrom ?? pointer)),
                width: percent(Math.abs(pointer - (dragFrom ?? pointer))),
              }}
            />
          </div>
        )}
      </div>
    </section>
  );
}
