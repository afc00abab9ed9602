import type { JSX } from "preact";
import { useState } from "preact/hooks";
import type { Elements, Picture, Tensor } from "../answers";
import { urlOf, useAsked } from "../ask";
import { sentence } from "../format";
import { handleKey } from "../keys";
import { Field, Switch } from "../parts/bits";
import { Answered, Notice } from "../parts/states";
import { adjust, numberIn, type Parameters } from "../route";
import { useSession } from "../session";
import { Histogram, Tiles } from "./pictures";

function Table({ table, picture }: { table: Elements; picture: Picture }): JSX.Element {
  const [rows, columns] = [table.lines.length, table.headings.length];
  const by = (down: number, right: number): (() => void) | undefined => {
    const possible =
      (down < 0 && table.row > 0) ||
      (down > 0 && table.row + rows < picture.rows) ||
      (right < 0 && table.column > 0) ||
      (right > 0 && table.column + columns < picture.columns);
    const to = { row: Math.max(table.row + down, 0), column: Math.max(table.column + right, 0) };
    return possible ? () => adjust(to) : undefined;
  };
  const pages = [
    ["←", "Earlier columns", by(0, -columns)],
    ["→", "Later columns", by(0, columns)],
    ["↑", "Earlier rows", by(-rows, 0)],
    ["↓", "Later rows", by(rows, 0)],
  ] as const;
  const keys = { ArrowLeft: by(0, -1), ArrowRight: by(0, 1), ArrowUp: by(-1, 0), ArrowDown: by(1, 0) };
  const bad = picture.first_non_finite;
  const styleOf = (cell: string): string => (cell.includes("nan") ? "nan" : cell.includes("inf") ? "inf" : "");
  return (
    <>
      {pages.some(([, , move]) => move) && (
        <div class="group">
          {pages.map(([arrow, label, move]) => (
            <button key={label} aria-label={label} title={label} disabled={!move} onClick={move}>
              {arrow}
            </button>
          ))}
          {bad && <button onClick={() => adjust(bad)}>Go to the first NaN or Inf</button>}
        </div>
      )}
      <div
        class="elements"
        tabIndex={0}
        role="group"
        aria-label="Elements"
        onKeyDown={(event) => handleKey(event, keys)}
      >
        <table>
          <thead>
            <tr>
              <td />
              {table.headings.map((heading) => (
                <th key={heading}>{heading}</th>
              ))}
            </tr>
          </thead>
          <tbody>
            {table.lines.map(({ index, cells }, row) => (
              <tr key={row}>
                <th scope="row">[{index.join(", ")}]</th>
                {cells.map((cell, column) => (
                  <td key={column} class={styleOf(cell)}>
                    {cell.replace("nan", "NaN").replace("inf", "Inf")}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </>
  );
}

function Slice({ question, version }: { question: Parameters; version: string }): JSX.Element {
  const { parameters } = useSession();
  const picture = useAsked("picture", question, version);
  const corner = { row: numberIn(parameters, "row"), column: numberIn(parameters, "column") };
  const table = useAsked("elements", { ...question, ...corner }, version);
  const centre = (row: number, column: number): void => {
    const [rows = 0, columns = 0] = [table.data?.lines.length, table.data?.headings.length];
    adjust({ row: Math.max(row - (rows >> 1), 0), column: Math.max(column - (columns >> 1), 0) });
  };
  return (
    <Answered asked={picture} waiting={question.recompute ? "Executing the step" : "Reading values"}>
      {(data) =>
        data.rows === 0 ? (
          <Notice title="No elements" />
        ) : (
          <>
            {data.rows * data.columns > 1 && (
              <div class="pictures">
                <Tiles picture={data} table={table.data} onPick={centre} />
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

function NotKept({ tensor, onRecompute }: { tensor: Tensor; onRecompute: () => void }): JSX.Element {
  if (tensor.rerunnable) {
    return (
      <Notice title="Its values were not kept, and can be recomputed">
        <p>That executes the recorded ops on this machine, and checks the result against its fingerprint.</p>
        <button class="primary" onClick={onRecompute}>
          Recompute
        </button>
      </Notice>
    );
  }
  const options = `keep=[${JSON.stringify(tensor.tensor)}]${tensor.step === "initial" ? "" : `, keep_steps="${tensor.step}"`}`;
  return (
    <Notice title="Not recorded">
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
