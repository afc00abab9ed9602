import type { JSX } from "preact";
import type { Tensor } from "../answers";
import { chosenSide, prefixed } from "../compare/sides";
import { formatStep, sentence } from "../format";
import { Outdated, useKeys } from "../keys";
import { Choice, Facts, Field, Source, StepPicker } from "../parts/bits";
import { Answered, Notice } from "../parts/states";
import { Summaries } from "../parts/Summaries";
import { go, link, linkHere } from "../route";
import { useAnswer, usePlaceLink, useSession } from "../session";
import { History } from "./History";
import { Values } from "./Values";

function Heading({ tensor }: { tensor: Tensor }): JSX.Element {
  const { run, parameters } = useSession();
  const placeLink = usePlaceLink();
  const side = chosenSide(parameters);
  const here = prefixed(side, { tensor: tensor.tensor, step: tensor.step, call: tensor.call });
  useKeys({ w: () => go(placeLink("why", tensor)) });
  return (
    <div class="lead">
      <div>
        <h1>{tensor.tensor}</h1>
        <p>
          <Facts place={tensor} more={[tensor.kind !== "output" && tensor.kind, tensor.placement]} />
        </p>
        <Source source={tensor.source} />
      </div>
      <div class="group">
        <a class="button" href={placeLink("step", tensor)}>
          Show in its step
        </a>
        {run.paths.length > 1 && (
          <a class="button" href={link("compare", here)}>
            Show beside {side === "a" ? "B" : "A"}
          </a>
        )}
        <a class="button" title="w" href={placeLink("why", tensor)}>
          Where did this come from?
        </a>
      </div>
    </div>
  );
}

function Summary({ tensor }: { tensor: Tensor }): JSX.Element {
  if (tensor.summary) {
    const both = tensor.before ? [tensor.before, tensor] : [tensor];
    return <Summaries columns={both.map((each) => [formatStep(each.step), each])} />;
  }
  return (
    <Notice title="Not recorded">
      <p>{sentence(tensor.not_recorded ?? "")}</p>
    </Notice>
  );
}

export function TensorView(): JSX.Element {
  const { run, parameters } = useSession();
  const [name, step] = [parameters.get("tensor") ?? "", parameters.get("step")];
  const asked = useAnswer("tensor", name ? { tensor: name, step, call: parameters.get("call") } : null);
  const tensor = asked.data;
  const calls = Array.from({ length: tensor?.calls ?? 0 }, (_, call) => [String(call), String(call)] as const);
  const notes = [calls.length > 1 && "all calls", run.ranks.length > 1 && `rank ${run.rank}`];
  const dimmed = asked.stale ? "answered stale" : "answered";
  const known = tensor !== undefined || asked.failure?.kind === "not_recorded";
  return (
    <div class="page tensor-view">
      <div class="toolbar">
        <Field label="Tensor" value={name} size={40} onCommit={(text) => go(link("tensor", { tensor: text, step }))} />
        <Outdated.Provider value={asked.stale}>
          {name && <StepPicker step={step ?? String(tensor?.step ?? "")} adjacent={tensor} />}
        </Outdated.Provider>
        {tensor && calls.length > 1 && (
          <Choice
            label="Call"
            value={String(tensor.call)}
            options={calls}
            onChange={(call) => go(linkHere({ call }))}
          />
        )}
      </div>
      {name ? (
        <>
          <Answered asked={asked} waiting="Reading the tensor">
            {(data) => <Heading tensor={data} />}
          </Answered>
          <div class="summary-and-history">
            <div class={dimmed}>{tensor && <Summary tensor={tensor} />}</div>
            {run.span && known && (
              <History
                whole={run.span}
                tensor={name}
                step={typeof tensor?.step === "number" ? tensor.step : undefined}
                note={notes.filter(Boolean).join(", ")}
              />
            )}
          </div>
          <div class={dimmed}>
            {tensor?.summary && <Values key={`${tensor.tensor} ${tensor.step}`} tensor={tensor} />}
          </div>
        </>
      ) : (
        <Notice title="No tensor is chosen">
          <p>
            Type its name above, or pick one in a <a href={link("step")}>step</a>.
          </p>
        </Notice>
      )}
    </div>
  );
}
