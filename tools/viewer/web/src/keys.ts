// The page's keys may be typed ahead: each acts on what the one before it led to, and waits until that is shown.
import { createContext } from "preact";
import { useContext, useLayoutEffect, useRef } from "preact/hooks";

export type Keys = Record<string, (() => void) | undefined>;

/** Whether what it encloses still shows the answer to an earlier question. */
export const Outdated = createContext<boolean | undefined>(undefined);

interface Binding {
  keys: Keys;
  /** Undefined for keys that depend on no answer. They never wait. */
  outdated?: boolean;
}

const bindings = new Set<Binding>();
let typedAhead: string[] = [];
let moves = 0; // That are under way.
let timer: number | undefined;

function isForPage(event: KeyboardEvent): boolean {
  const target = event.target as Element;
  const typed = target.matches("input:not([type=checkbox]), select, textarea, dialog *");
  const activates = event.key === "Enter" && target.matches("a, button, summary");
  // AltGr, which some keyboards need for [ and ], counts as Ctrl and Alt.
  const chord = event.metaKey || (event.ctrlKey !== event.altKey && !"[]".includes(event.key));
  return !(typed || activates || chord || event.defaultPrevented);
}

/** Runs the action for the event's key, unless that is being typed into a field. */
export function handleKey(event: KeyboardEvent, keys: Keys): void {
  const action = keys[event.key];
  if (!action || !isForPage(event)) return;
  event.preventDefault();
  action();
}

const bindingOf = (key: string): Binding | undefined => [...bindings].find((binding) => key in binding.keys);

/** A key that nothing takes may be for a part of the page that is still being read. */
function mustWait(key: string): boolean {
  return moves > 0 || (bindingOf(key)?.outdated ?? [...bindings].some((binding) => binding.outdated));
}

function catchUpSoon(): void {
  clearTimeout(timer);
  timer = setTimeout(() => {
    const [key] = typedAhead;
    if (key === undefined || mustWait(key)) return;
    typedAhead.shift();
    bindingOf(key)?.keys[key]?.();
    catchUpSoon();
  });
}

/** For when a key did not lead where those after it assume, or led to something that must be read first. */
export function dropTypedAhead(): void {
  typedAhead = [];
}

/** Says whether the page took the key. Escape, and any key that never waits, drops those that were typed ahead. */
export function press(key: string, repeated = false): boolean {
  const binding = bindingOf(key);
  if (key === "Escape" || (binding && binding.outdated === undefined)) {
    dropTypedAhead();
  } else if ((binding ?? (key.length === 1 || key === "Enter")) && (typedAhead.length > 0 || mustWait(key))) {
    if (!repeated) typedAhead.push(key); // One that is held down would overshoot.
    return binding !== undefined;
  }
  const action = binding?.keys[key];
  action?.();
  return action !== undefined;
}

addEventListener("keydown", (event) => {
  if (isForPage(event) && press(event.key, event.repeat)) event.preventDefault();
});
addEventListener("pointerdown", (event) => {
  if (!(event.target as Element).closest("button")) dropTypedAhead();
});

/** Keys for the whole page, while the component is shown. */
export function useKeys(keys: Keys): void {
  const binding = useRef<Binding>({ keys }).current;
  Object.assign(binding, { keys, outdated: useContext(Outdated) });
  useLayoutEffect(catchUpSoon, [binding.outdated]);
  useLayoutEffect(() => {
    bindings.add(binding);
    return () => {
      bindings.delete(binding);
      catchUpSoon();
    };
  }, [binding]);
}

/** Keys wait while the page is `moving` to a place that is not known yet. */
export function useMoving(moving: boolean): void {
  useLayoutEffect(() => {
    if (!moving) return undefined;
    ++moves;
    return () => {
      --moves;
      catchUpSoon();
    };
  }, [moving]);
}
