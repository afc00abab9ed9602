import type { ComponentChildren, JSX } from "preact";
import { useContext } from "preact/hooks";
import type { Asked, Failure } from "../ask";
import { sentence } from "../format";
import { Outdated } from "../keys";

export function Notice(props: { title?: string; tone?: "error"; children?: ComponentChildren }): JSX.Element {
  return (
    <div class={`notice ${props.tone ?? ""}`} role={props.tone ? "alert" : "status"}>
      {props.title && <h3>{props.title}</h3>}
      {props.children}
    </div>
  );
}

export function Failed({ failure }: { failure: Failure }): JSX.Element {
  const absent = failure.kind === "not_recorded";
  return (
    <Notice title={absent ? "Not recorded" : "This could not be shown"} tone={absent ? undefined : "error"}>
      <p>{sentence(failure.message)}</p>
    </Notice>
  );
}

export function OneRun(): JSX.Element {
  return (
    <Notice title="There is one run, and nothing to compare it with">
      <p>
        Give two: <code>steptape view GOOD BAD</code>
      </p>
    </Notice>
  );
}

/** It appears only if the wait is long enough to notice. */
export function Waiting({ text, progress }: { text: string; progress?: number }): JSX.Element {
  return (
    <span class="waiting" role="status">
      {progress === undefined ? <progress key="unknown" /> : <progress value={progress} />} {text}
    </span>
  );
}

/** Shows the answer, the wait for it, or why there is none. The last answer stays, dimmed, until the next is there. */
export function Answered<T>(props: {
  asked: Asked<T>;
  waiting: string;
  class?: string;
  children: (data: T) => ComponentChildren;
}): JSX.Element {
  const { data, failure, stale, loading, progress } = props.asked;
  const enclosingOutdated = useContext(Outdated) ?? false;
  return (
    <div class={`answered ${props.class ?? ""} ${stale && data !== undefined ? "stale" : ""}`} aria-busy={loading}>
      <Outdated.Provider value={stale || enclosingOutdated}>
        {failure ? <Failed failure={failure} /> : data !== undefined && props.children(data)}
      </Outdated.Provider>
      {loading && <Waiting text={props.waiting} progress={progress} />}
    </div>
  );
}

/** What could not be looked at. `count` may be more than is listed. */
export function Omissions({ listed, count }: { listed: string[]; count: number }): JSX.Element | null {
  if (count === 0) return null;
  return (
    <details class="omissions">
      <summary>Not recorded, so not checked ({count})</summary>
      <ul>
        {listed.map((text) => (
          <li key={text}>{text}</li>
        ))}
        {count > listed.length && <li>and {count - listed.length} more</li>}
      </ul>
    </details>
  );
}
