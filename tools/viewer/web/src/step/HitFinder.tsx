import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { ask, type Failure } from "../ask";
import { sentence } from "../format";
import { dropTypedAhead, press, useKeys, useMoving } from "../keys";
import { Waiting } from "../parts/states";
import { go, link, linkHere, type Parameters } from "../route";
import { useSession } from "../session";

const WITHOUT_WATCHPOINTS = ["nan"]; // Not Inf, of which every attention mask is full.

/** Moves to the next or previous hit, in this step or any other. `from` names a step, and perhaps an op. */
export function HitFinder({ from }: { from: Parameters }): JSX.Element {
  const { which, rules } = useSession();
  const [search, setSearch] = useState<{ progress?: number } | null>(null);
  const [message, setMessage] = useState("");
  const abort = useRef(new AbortController());
  useEffect(() => () => abort.current.abort(), []);
  const what = rules.length > 0 ? "hit" : "NaN";

  const stop = (): void => {
    abort.current.abort();
    abort.current = new AbortController();
    setSearch(null);
    setMessage("");
  };
  const dismiss = (): void => {
    dropTypedAhead();
    stop();
  };
  const find = (backward: boolean) => (): void => {
    stop();
    setSearch({});
    const { signal } = abort.current;
    const finish = (text: string): void => {
      if (signal.aborted) return;
      if (text) dropTypedAhead();
      setSearch(null);
      setMessage(text);
    };
    const watch = rules.length > 0 ? rules : WITHOUT_WATCHPOINTS;
    ask("hit", { ...which, ...from, watch, backward }, signal, setSearch).then(
      ({ place, not_recorded }) => {
        const passed = not_recorded.length > 0 ? `Not recorded on the way: ${not_recorded.join("; ")}.` : "";
        finish(place ? passed : `No ${backward ? "earlier" : "later"} ${what}. ${passed}`);
        if (place)
          go(linkHere({ step: place.step, tensor: place.tensor, call: place.call, search: null, phase: null }));
      },
      (failure: unknown) => finish(sentence((failure as Failure).message)),
    );
  };
  useMoving(search !== null);
  useKeys({ n: find(false), p: find(true), N: find(true), Escape: search || message ? stop : undefined });

  return (
    <div class="group">
      <a href={link("watch")} title="Choose what counts as a hit">
        {rules.length > 0 ? "Hits" : what}
      </a>
      <button aria-label={`Previous ${what}`} title={`Previous ${what}  p`} onClick={() => press("p")}>
        ‹
      </button>
      <button aria-label={`Next ${what}`} title={`Next ${what}  n`} onClick={() => press("n")}>
        ›
      </button>
      {(search ?? message) && (
        <div class="toast">
          {search ? <Waiting text="Searching" progress={search.progress} /> : <span role="status">{message}</span>}
          <button class="quiet" onClick={dismiss}>
            {search ? "Stop" : "Close"}
          </button>
        </div>
      )}
    </div>
  );
}
