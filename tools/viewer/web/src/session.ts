import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { Answers, Check, Place, Run } from "./answers";
import { useAsked, type Asked } from "./ask";
import type { Execution } from "./compare/execution";
import { link, type Parameters, type View } from "./route";

/** What all views share. */
export interface Session {
  run: Run;
  parameters: URLSearchParams;
  /** Which trace, rank and attempt the URL names. */
  which: Parameters;
  rules: string[];
  findings: Asked<Check>;
  /** Of the rules. */
  hits: Asked<Check>;
  execution: Execution;
  /** Changes whenever the colours do. */
  theme: string;
}

export const SessionContext = createContext<Session | null>(null);

export function useSession(): Session {
  const session = useContext(SessionContext);
  if (!session) throw new Error("a view is outside the app");
  return session;
}

/** About the chosen trace and rank, and kept up with a live run. */
export function useAnswer<R extends keyof Answers>(route: R, parameters: Parameters | null): Asked<Answers[R]> {
  const { run, which } = useSession();
  return useAsked(route, parameters && { ...which, ...parameters }, run.version);
}

export function placeParameters(place: Place, run: Run): Parameters {
  const rank = run.ranks.length > 1 ? place.rank : null;
  // A later attempt may have replaced the step.
  const isEarlier = place.attempt !== run.attempts.at(-1);
  return {
    step: place.step,
    tensor: place.tensor,
    call: place.call,
    rank,
    ...(isEarlier && { attempt: place.attempt }),
  };
}

export function usePlaceLink(): (view: View, place: Place, more?: Parameters) => string {
  const { run } = useSession();
  return (view, place, more) => link(view, { ...placeParameters(place, run), ...more });
}
