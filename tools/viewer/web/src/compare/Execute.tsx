import type { JSX } from "preact";
import type { Asked } from "../ask";
import type { Comparison } from "../answers";
import { Failed, Notice, Waiting } from "../parts/states";

/** The way from a comparison of kept values to one in float64. `asked` is that one, once it has been started. */
export function Execute(props: {
  asked: Asked<Comparison> | undefined;
  outdated: boolean;
  onStart: () => void;
  onCancel: () => void;
}): JSX.Element | null {
  const { asked } = props;
  if (asked?.data && !asked.loading && !props.outdated) return null;
  return (
    <>
      {asked?.failure && <Failed failure={asked.failure} />}
      <Notice>
        {asked?.loading ? (
          <div class="toolbar">
            <button onClick={props.onCancel}>Cancel</button>
            <Waiting
              text="Executing both runs in float64. You can use other views meanwhile."
              progress={asked.progress || undefined}
            />
          </div>
        ) : (
          <div class="toolbar">
            <button class="primary" onClick={props.onStart}>
              Execute both in float64
            </button>
            <p>
              {asked?.data
                ? "A trace has changed since this comparison began."
                : "That tells rounding from a bug. It executes the recorded ops of both runs on the machine that serves this page."}
            </p>
          </div>
        )}
      </Notice>
    </>
  );
}
