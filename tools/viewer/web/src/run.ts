import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Run } from "./answers";
import { useAsked, type Failure } from "./ask";
import type { Parameters } from "./route";

/**
 * Looks at a run each second while it is running, and now and then in case it is resumed. Through a failure it keeps
 * the last that it saw. After one its version is new, so that what failed meanwhile is asked again.
 */
export function useRun(which: Parameters | null): { run?: Run; failure?: Failure } {
  const [tick, setTick] = useState(0);
  const { data, failure, stale } = useAsked("run", which, String(tick));
  const period = data?.state === "finished" || data?.state === "died" ? 5000 : 1000;
  useEffect(() => {
    const timer = setInterval(() => setTick((count) => count + (document.hidden ? 0 : 1)), period);
    return () => clearInterval(timer);
  }, [period]);

  const key = JSON.stringify(which);
  const seen = useRef<{ run?: Run; key?: string; failed: boolean; recoveries: number }>({
    failed: false,
    recoveries: 0,
  });
  if (data && !stale) {
    seen.current = { run: data, key, failed: false, recoveries: seen.current.recoveries + Number(seen.current.failed) };
  }
  seen.current.failed ||= failure !== undefined;
  const { recoveries } = seen.current;
  const latest = failure && seen.current.key !== key ? undefined : seen.current.run;
  const run = useMemo(() => latest && { ...latest, version: `${latest.version} ${recoveries}` }, [latest, recoveries]);
  return { run, failure };
}
