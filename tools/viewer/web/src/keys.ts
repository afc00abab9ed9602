import { useEffect, useRef } from "preact/hooks";

export type Keys = Record<string, (() => void) | undefined>;

/** Runs the action for the event's key, unless that is being typed into a field. */
export function handleKey(event: KeyboardEvent, keys: Keys): void {
  const target = event.target as Element;
  const typed = target.matches("input:not([type=checkbox]), select, textarea, dialog *");
  const activates = event.key === "Enter" && target.matches("a, button, summary");
  // AltGr, which some keyboards need for [ and ], counts as Ctrl and Alt.
  const chord = event.metaKey || (event.ctrlKey !== event.altKey && !"[]".includes(event.key));
  const action = keys[event.key];
  if (!action || typed || activates || chord || event.defaultPrevented) return;
  event.preventDefault();
  action();
}

/** Keys for the whole page, while the component is shown. */
export function useKeys(keys: Keys): void {
  const latest = useRef(keys);
  latest.current = keys;
  useEffect(() => {
    const listener = (event: KeyboardEvent): void => handleKey(event, latest.current);
    addEventListener("keydown", listener);
    return () => removeEventListener("keydown", listener);
  }, []);
}
