import type { JSX } from "preact";
import { useState } from "preact/hooks";
import type { Tensor } from "../answers";
import { urlOf, useAsked } from "../ask";
import { sentence } from "../format";
import { Field, Switch } from "../parts/bits";
import { Answered, Notice } from "../parts/states";
import { adjust, type Parameters } from "../route";
import { useSession } from "../session";
import { Histogram, Tiles } from "./pictures";
import { centreTable, cornerIn, Table } from "./Table";

function Slice({ question, version }: { question: Parameters; version: string }): JSX.Element {
  const { parameters } = useSession();
  const picture = useAsked("picture", question, version);
  const table = useAsked("elements", { ...question, ...cornerIn(parameters) }, version);
  return (
    <Answered asked={picture} waiting={question.recompute ? "Executing the step" : "Reading values"}>
      {(data) =>
        data.rows === 0 ? (
          <Notice title="No elements" />
        ) : (
          <>
            {data.rows * data.columns > 1 && (
              <div class="pictures">
                <Tiles
                  picture={data}
                  table={table.data}
                  onPick={(row, column) => centreTable(table.data, row, column)}
                />
                <Histogram picture={data} />
              </div>
            )}
            <Answered asked={table} waiting="Reading values">
              {(elements) => <Table table={elements} picture={data} />}
            </Answered>
          </>
        )
      }
    </Answered>
  );
}

/** `subject` says whose values these are, where that is not plain. */
export function NotKept(props: { tensor: Tensor; subject?: string; onRecompute: () => void }): JSX.Element {
  const { tensor, subject } = props;
  const title = subject ? `${subject} were not recorded` : "Not recorded";
  if (!tensor.summary)
    return (
      <Notice title={title}>
        <p>{sentence(tensor.not_recorded ?? "")}</p>
      </Notice>
    );
  if (tensor.rerunnable) {
    return (
      <Notice title={`${subject ?? "Its values"} were not kept, and can be recomputed`}>
        <p>That executes the recorded ops on this machine, and checks the result against its fingerprint.</p>
        <button class="primary" onClick={props.onRecompute}>
          Recompute
        </button>
      </Notice>
    );
  }
  const options = `keep=[${JSON.stringify(tensor.tensor)}]${tensor.step === "initial" ? "" : `, keep_steps="${tensor.step}"`}`;
  return (
    <Notice title={title}>
      <p>{sentence(tensor.why_not_kept)}</p>
      <p>
        Record with <code>{options}</code> to have them, or with <code>rerunnable=True</code> to recompute any tensor.
      </p>
    </Notice>
  );
}

export function Values({ tensor }: { tensor: Tensor }): JSX.Element {
  const { parameters, which } = useSession();
  // Not in the URL, so that opening a link executes nothing.
  const [mayRecompute, setMayRecompute] = useState(false);
  const [slice, change] = [parameters.get("slice") ?? "", parameters.has("change") && tensor.before !== null];
  const lacking = [tensor, ...(change && tensor.before ? [{ ...tensor, ...tensor.before }] : [])].find(
    (each) => !each.has_values,
  );
  const recompute = lacking !== undefined && mayRecompute && tensor.rerunnable;
  const subject = { ...which, step: tensor.step, tensor: tensor.tensor, call: tensor.call, recompute };
  const available = !lacking || recompute;
  return (
    <section aria-label="Values">
      <div class="toolbar">
        <h2>Values {recompute && <span class="muted">recomputed</span>}</h2>
        {(tensor.has_values || recompute) && (
          <>
            <Field
              label="Slice"
              value={slice}
              placeholder={tensor.shape?.map(() => ":").join(", ")}
              onCommit={(text) => adjust({ slice: text, row: null, column: null })}
            />
            {tensor.before && (
              <Switch on={change} onChange={(on) => adjust({ change: on })}>
                Change from {tensor.before.step === "initial" ? "the initial state" : `step ${tensor.before.step}`}
              </Switch>
            )}
            <a class="button end" href={urlOf("api/npy", subject)} download>
              Download .npy
            </a>
          </>
        )}
      </div>
      {available ? (
        <Slice
          question={{ ...subject, slice, change }}
          version={`${tensor.attempt} ${tensor.summary?.fingerprint ?? ""}`}
        />
      ) : (
        <NotKept
          tensor={{
            ...lacking,
            why_not_kept: lacking.why_not_kept || `its values were not kept in step ${lacking.step}`,
          }}
          onRecompute={() => setMayRecompute(true)}
        />
      )}
    </section>
  );
}
