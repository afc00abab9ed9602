import type { JSX } from "preact";
import type { Neighbour, Neighbours, Op, Step } from "../answers";
import { useKeys } from "../keys";
import { Badges, Facts, Source, Tail } from "../parts/bits";
import { go } from "../route";
import { usePlaceLink } from "../session";

function Node({ node, href }: { node: Neighbour; href?: string }): JSX.Element {
  return (
    <a class="node" href={href}>
      <span class="node-name">
        <Tail text={node.name} />
        <Badges flags={node.flags} />
      </span>
      <span class="muted">{node.brief}</span>
    </a>
  );
}

function Branch({ op, side, none }: { op: Op; side: "inputs" | "users"; none: string }): JSX.Element {
  const placeLink = usePlaceLink();
  const { listed, count }: Neighbours = op[side];
  if (count === 0) return <p class="muted">{none}</p>;
  return (
    <ul class={`branch ${side}`} aria-label={side}>
      {listed.map((node, i) => (
        <li key={i}>
          <Node node={node} href={node.place ? placeLink("step", node.place) : undefined} />
        </li>
      ))}
      {count > listed.length && <li class="muted">and {count - listed.length} more</li>}
    </ul>
  );
}

export function OpPanel({ op, hits }: { op: Op; hits: Step["hits"] }): JSX.Element {
  const placeLink = usePlaceLink();
  const outputs = op.outputs.listed;
  const subject = (outputs.find((output) => output.flags !== 0) ?? outputs[0])?.place;
  useKeys({
    Enter: () => subject && go(placeLink("tensor", subject)),
    w: () => subject && go(placeLink("why", subject)),
  });
  return (
    <>
      <h2>{op.name}</h2>
      <p>
        <Facts place={op.place} more={[op.kind !== "output" && op.kind, op.calls > 1 && `call ${op.place.call}`]} />
      </p>
      <Source source={op.place.source} />
      {op.forward && (
        <p class="muted">
          The backward of <a href={placeLink("step", op.forward)}>{op.forward.tensor}</a>
        </p>
      )}
      {op.arguments && <code class="muted">{op.arguments}</code>}
      {hits.map((hit, i) => (
        <p key={i}>
          <span class="badge hit">hit</span> <code>{hit.rule}</code>: {hit.evidence}
        </p>
      ))}
      {subject && (
        <div class="group">
          <a class="button" title="Enter" href={placeLink("tensor", subject)}>
            Open the tensor
          </a>
          <a class="button" title="w" href={placeLink("why", subject)}>
            Where did this come from?
          </a>
        </div>
      )}
      <div class="graph">
        <h3>Reads</h3>
        <Branch op={op} side="inputs" none="Nothing that is recorded." />
        <div class="subject" role="group" aria-label="outputs">
          <b>{op.place.op_type || op.kind}</b>
          {outputs.map((node) => (
            <Node key={node.name} node={node} href={node.place ? placeLink("tensor", node.place) : undefined} />
          ))}
          {outputs.length === 0 && <span class="muted">It has no outputs of its own.</span>}
        </div>
        <h3>Read by</h3>
        <Branch op={op} side="users" none="No recorded op of this step reads it." />
      </div>
    </>
  );
}
