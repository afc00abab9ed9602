import type { JSX } from "preact";
import { useState } from "preact/hooks";
import type { Link, Why } from "../answers";
import { counted } from "../format";
import { Facts, Origin, Tail } from "../parts/bits";
import { Answered } from "../parts/states";
import { link } from "../route";
import { useAnswer, usePlaceLink, useSession } from "../session";

function ChainLink({ item, origin }: { item: Link; origin: boolean }): JSX.Element {
  const placeLink = usePlaceLink();
  return (
    <li class={`${origin ? "origin" : ""} ${item.inferred ? "inferred" : ""}`}>
      <a class="node" href={placeLink("step", item)}>
        <span class="node-name">
          <Tail text={item.tensor} />
          {origin && <span class="badge nan">origin</span>}
        </span>
        <Facts
          place={item}
          more={[item.kind !== "output" && item.kind, item.inferred && "by order, with no recorded edge"]}
        />
        <span>{item.evidence}</span>
        <code class="muted">
          <Tail text={item.source} />
        </code>
      </a>
    </li>
  );
}

/** Runs of ops that only passed it on are folded. */
function Chain({ chain }: { chain: Link[] }): JSX.Element {
  const [all, setAll] = useState(false);
  return (
    <ol class="chain" aria-label="Chain">
      {chain.map((item, i) => {
        if (all || item.telling) return <ChainLink key={i} item={item} origin={i === chain.length - 1} />;
        return (
          chain[i - 1]?.telling && (
            <li key={i} class="folded">
              <button class="quiet" onClick={() => setAll(true)}>
                {counted(
                  chain.slice(i).findIndex((later) => later.telling),
                  "op",
                )}{" "}
                passed it on. Show them
              </button>
            </li>
          )
        );
      })}
    </ol>
  );
}

function Explanation({ why }: { why: Why }): JSX.Element {
  const placeLink = usePlaceLink();
  const { origin, forward } = why;
  if (!origin) {
    return (
      <section class={`verdict ${why.not_recorded ? "unsure" : "good"}`}>
        <p class="muted">{why.ending.message}</p>
        <h1>Nothing to follow</h1>
        <p>{why.message}</p>
        <p class="muted">
          This follows a NaN, an Inf or a leap in size. Start from any tensor of a <a href={link("step")}>step</a>.
        </p>
      </section>
    );
  }
  return (
    <>
      <section class="verdict bad" aria-label="Origin">
        <div class="lead">
          <div>
            <p class="muted">{why.ending.message}</p>
            <h1>{why.headline}</h1>
            <Origin place={origin} />
            <p>{why.message}</p>
            {forward && (
              <p class="muted">
                It is the backward of <a href={placeLink("step", forward)}>{forward.tensor}</a>.
              </p>
            )}
          </div>
          <div class="group">
            <a class="button primary" href={placeLink("step", origin)}>
              Open the op
            </a>
            <a class="button" href={placeLink("tensor", origin)}>
              Open the tensor
            </a>
          </div>
        </div>
      </section>
      {why.chain.length > 1 && (
        <>
          <h2>Each came from the one below it</h2>
          <Chain chain={why.chain} />
        </>
      )}
    </>
  );
}

export function WhyView(): JSX.Element {
  const { parameters } = useSession();
  const [tensor, step, call] = ["tensor", "step", "call"].map((key) => parameters.get(key));
  const asked = useAnswer("why", { tensor, step, call });
  return (
    <div class="page narrow">
      <Answered asked={asked} waiting="Following it back">
        {(why) => <Explanation why={why} />}
      </Answered>
    </div>
  );
}
