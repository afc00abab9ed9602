import { createContext } from "preact";
import { useContext, useLayoutEffect, useRef } from "preact/hooks";

export type Keys = Record<string, (() => void) | undefined>;

/** Whether what it encloses still shows the answer to an earlier question. If so, its keys wait for the new one. */
export const Outdated = createContext<boolean | undefined>(undefined);

interface Binding {
  keys: Keys;
  /** Undefined for keys that depend on no answer. They never wait. */
  outdated?: boolean;
}

const bindings = new Set<Binding>();
const typedAhead: { key: string; binding: Binding }[] = [];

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

/** One key at a time, so that each acts on the page that the one before it led to. */
function catchUp(): void {
  const [next] = typedAhead;
  if (!next || (next.binding.outdated && bindings.has(next.binding))) return;
  typedAhead.shift();
  if (bindings.has(next.binding)) next.binding.keys[next.key]?.();
  catchUpSoon();
}

let timer: number | undefined;
function catchUpSoon(): void {
  clearTimeout(timer);
  if (typedAhead.length > 0) timer = setTimeout(catchUp);
}

function press(binding: Binding, key: string, repeated = false): void {
  const waits = binding.outdated === true || (binding.outdated === false && typedAhead.length > 0);
  if (!waits) binding.keys[key]?.();
  else if (!repeated) typedAhead.push({ key, binding }); // A key that is held down would overshoot.
}

/** Keys for the whole page, while the component is shown. Returns a way for a button to press one. */
export function useKeys(keys: Keys): (key: string) => void {
  const binding = useRef<Binding>({ keys }).current;
  Object.assign(binding, { keys, outdated: useContext(Outdated) });
  useLayoutEffect(catchUpSoon, [binding.outdated]);
  useLayoutEffect(() => {
    const listener = (event: KeyboardEvent): void => {
      const bound = binding.outdated ? event.key in binding.keys : binding.keys[event.key];
      if (!bound || !isForPage(event)) return;
      event.preventDefault();
      press(binding, event.key, event.repeat);
    };
    bindings.add(binding);
    addEventListener("keydown", listener);
    return () => {
      removeEventListener("keydown", listener);
      bindings.delete(binding);
      catchUpSoon();
    };
  }, [binding]);
  return (key) => press(binding, key);
}
