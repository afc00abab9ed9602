// All that a view shows follows from the URL's fragment: #/VIEW?PARAMETERS.
import { useLayoutEffect, useState } from "preact/hooks";

export const VIEWS = ["overview", "step", "tensor", "why", "watch", "diff", "compare"] as const;
export type View = (typeof VIEWS)[number];
export type Parameters = Record<string, string | number | boolean | readonly string[] | null | undefined>;

export interface Route {
  view: View;
  parameters: URLSearchParams;
}

const CARRIED = ["other", "rank", "attempt", "watch"];
// Browsers ignore a page that rewrites its URL as often as a key repeats.
const MS_BETWEEN_REWRITES = 100;

/** False, null, undefined and "" remove a parameter. */
export function merged(base: URLSearchParams, changes: Parameters): URLSearchParams {
  const result = new URLSearchParams(base);
  for (const [key, value] of Object.entries(changes)) {
    result.delete(key);
    if (value === undefined || value === null || value === false || value === "") continue;
    for (const each of typeof value === "object" ? value : [value === true ? 1 : value])
      result.append(key, String(each));
  }
  return result;
}

function parse(fragment: string): Route {
  const [path = "", query] = fragment.split(/\?(.*)/s);
  return { view: VIEWS.find((view) => path === `#/${view}`) ?? "overview", parameters: new URLSearchParams(query) };
}

function fragmentOf({ view, parameters }: Route): string {
  const query = parameters.toString();
  return `#/${view}${query && "?"}${query}`;
}

let current = parse(location.hash);
let pendingRewrite: number | undefined;
const lastVisits = new Map<View, URLSearchParams>();
const listeners = new Set<(route: Route) => void>();

function arrive(route: Route): void {
  lastVisits.set(current.view, current.parameters);
  current = route;
  for (const listener of listeners) listener(route);
}

function rewrite(): void {
  clearTimeout(pendingRewrite);
  pendingRewrite = undefined;
  history.replaceState(null, "", fragmentOf(current));
}

addEventListener("hashchange", () => {
  clearTimeout(pendingRewrite);
  pendingRewrite = undefined;
  arrive(parse(location.hash));
});

export function useRoute(): Route {
  const [, setRoute] = useState(current);
  useLayoutEffect(() => {
    listeners.add(setRoute);
    return () => void listeners.delete(setRoute);
  }, []);
  return current;
}

function carried(): Parameters {
  return Object.fromEntries(CARRIED.map((key) => [key, current.parameters.getAll(key)]));
}

/** A link to a view of the same run and rank, with the same watchpoints. */
export function link(view: View, parameters: Parameters = {}): string {
  return fragmentOf({ view, parameters: merged(new URLSearchParams(), { ...carried(), ...parameters }) });
}

/** A link to the view as it was left. */
export function linkBack(view: View): string {
  const left = view === current.view ? current.parameters : lastVisits.get(view);
  return fragmentOf({ view, parameters: merged(left ?? new URLSearchParams(), carried()) });
}

/** A link to this view, with some changes. */
export function linkHere(changes: Parameters): string {
  return fragmentOf({ view: current.view, parameters: merged(current.parameters, changes) });
}

export function go(fragment: string): void {
  if (pendingRewrite !== undefined) rewrite();
  if (fragment !== fragmentOf(current)) history.pushState(null, "", fragment);
  arrive(parse(fragment));
}

/** Changes this view without a new entry in the history. */
export function adjust(changes: Parameters): void {
  arrive(parse(linkHere(changes)));
  pendingRewrite ??= setTimeout(rewrite, MS_BETWEEN_REWRITES);
}

export function numberIn(parameters: URLSearchParams, key: string): number | undefined {
  const text = parameters.get(key);
  return text !== null && /^\d+$/.test(text) ? Number(text) : undefined;
}
