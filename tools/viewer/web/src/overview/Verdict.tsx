import type { JSX } from "preact";
import type { Check, Hit } from "../answers";
import { counted } from "../format";
import { Origin } from "../parts/bits";
import { Answered, Omissions } from "../parts/states";
import { link } from "../route";
import { usePlaceLink, useSession } from "../session";

function OtherFindings({ hits }: { hits: Hit[] }): JSX.Element | null {
  const placeLink = usePlaceLink();
  if (hits.length === 0) return null;
  return (
    <details>
      <summary>{counted(hits.length, "more finding")}</summary>
      <ul>
        {hits.map((hit, i) => (
          <li key={i}>
            <a href={placeLink("step", hit)}>{hit.headline}</a> {hit.message}
          </li>
        ))}
      </ul>
    </details>
  );
}

function Findings({ check }: { check: Check }): JSX.Element {
  const placeLink = usePlaceLink();
  const [first, ...others] = check.hits;
  const failed = ["stalled", "died", "exception"].includes(check.ending.state) || check.job.length > 0;
  const tone = first || failed ? "bad" : check.not_recorded_count > 0 ? "unsure" : "good";
  return (
    <section class={`verdict ${tone}`} aria-label="Verdict">
      <div class="lead">
        <div>
          {failed ? <h2>{check.ending.message}</h2> : <p class="muted">{check.ending.message}</p>}
          {check.job.map((text) => (
            <h2 key={text}>{text}</h2>
          ))}
          <h1>{check.headline}</h1>
          {first && <Origin place={first} />}
          {first && <p>{first.message}</p>}
          {!first && (
            <p class="muted">Nothing that is recorded shows a NaN, an overflow, a loss spike or a layer in trouble.</p>
          )}
        </div>
        {first && (
          <div class="group">
            <a class="button primary" href={link("why")}>
              Follow it back
            </a>
            <a class="button" href={placeLink("step", first)}>
              Open the step
            </a>
          </div>
        )}
      </div>
      {check.notes.map((text) => (
        <p key={text} class="muted">
          {text}
        </p>
      ))}
      <OtherFindings hits={others} />
      <Omissions listed={check.not_recorded} count={check.not_recorded_count} />
    </section>
  );
}

export function Verdict(): JSX.Element {
  const { findings } = useSession();
  return (
    <Answered asked={findings} waiting="Looking for what went wrong" class="verdict-holder">
      {(check) => <Findings check={check} />}
    </Answered>
  );
}
