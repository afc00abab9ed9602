import type { JSX } from "preact";
import { useState } from "preact/hooks";
import type { Check } from "../answers";
import { ask, type Failure } from "../ask";
import { counted, formatCount, sentence } from "../format";
import { Tail } from "../parts/bits";
import { Answered, Notice, Omissions } from "../parts/states";
import { go, linkHere } from "../route";
import { usePlaceLink, useSession } from "../session";

const HITS_AT_A_TIME = 100;
const EXAMPLES = [
  "nan",
  "max_gt(param=1e4) on outputs",
  "tensor_too_small(abs_mean_lt=1e-9) on gradients",
  "tensor_not_changed on parameters",
];

/** The server reads the rule before it is taken. */
function RuleForm(props: { rule?: string; onSave: (rule: string) => void; children?: JSX.Element }): JSX.Element {
  const { which } = useSession();
  const [text, setText] = useState(props.rule ?? "");
  const [problem, setProblem] = useState("");
  const submit = (event: Event): void => {
    event.preventDefault();
    ask("rule", { ...which, watch: text }).then(
      ([rule = text]) => {
        props.onSave(rule);
        if (props.rule === undefined) setText("");
      },
      (failure: unknown) => setProblem(sentence((failure as Failure).message)),
    );
  };
  const changed = text.trim() !== (props.rule ?? "") && text.trim() !== "";
  return (
    <form class="rule" onSubmit={submit}>
      <input
        aria-label={props.rule === undefined ? "New watchpoint" : "Watchpoint"}
        aria-invalid={problem !== ""}
        list="conditions"
        placeholder="condition(parameter=number) on pattern"
        spellcheck={false}
        value={text}
        onInput={(event) => {
          setText(event.currentTarget.value);
          setProblem("");
        }}
      />
      {(changed || props.rule === undefined) && (
        <button class="primary" disabled={!changed}>
          {props.rule === undefined ? "Add" : "Save"}
        </button>
      )}
      {props.children}
      {problem && <p role="alert">{problem}</p>}
    </form>
  );
}

function Hits({ check }: { check: Check }): JSX.Element {
  const { run } = useSession();
  const placeLink = usePlaceLink();
  const [shown, setShown] = useState(HITS_AT_A_TIME);
  const ranks = run.ranks.length > 1;
  return (
    <>
      <h2>{check.headline}</h2>
      <Omissions listed={check.not_recorded} count={check.not_recorded_count} />
      {check.hits.length > 0 && (
        <table class="listing" aria-label="Hits">
          <thead>
            <tr>
              <th>step</th>
              {ranks && <th>rank</th>}
              <th>tensor</th>
              <th>rule</th>
              <th>evidence</th>
              <th>source</th>
            </tr>
          </thead>
          <tbody>
            {check.hits.slice(0, shown).map((hit, i) => (
              <tr key={i}>
                <td>{hit.step}</td>
                {ranks && <td>{hit.rank ?? "all"}</td>}
                <td>
                  <a href={placeLink("step", hit)}>{hit.tensor}</a>
                </td>
                <td title={hit.rule}>{/^\w*/.exec(hit.rule)?.[0]}</td>
                <td>{hit.message}</td>
                <td class="muted">
                  <Tail text={hit.source} />
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      {check.hits.length > shown && (
        <div>
          <button onClick={() => setShown(shown + HITS_AT_A_TIME)}>Show more</button>
        </div>
      )}
      {check.hits.length <= shown && check.hit_count > check.hits.length && (
        <p class="muted">
          These are the first {formatCount(check.hits.length)}. In a step, the keys n and p go through all of them.
        </p>
      )}
    </>
  );
}

export function WatchView(): JSX.Element {
  const { run, rules, hits } = useSession();
  const setRules = (watch: string[]): void => go(linkHere({ watch: [...new Set(watch)] }));
  const templates = run.conditions.map(({ name, parameters }) =>
    parameters.length > 0 ? `${name}(${parameters.map((each) => `${each}=`).join(", ")})` : name,
  );
  return (
    <div class="page narrow">
      <h1>Watchpoints</h1>
      <div>
        {rules.map((rule, i) => {
          const count = hits.stale ? undefined : hits.data?.rules[i]?.hits;
          return (
            <RuleForm key={rule} rule={rule} onSave={(edited) => setRules(rules.with(i, edited))}>
              <>
                <span class="muted count">{count !== undefined && counted(count, "hit")}</span>
                <button type="button" aria-label={`Remove ${rule}`} onClick={() => setRules(rules.toSpliced(i, 1))}>
                  Remove
                </button>
              </>
            </RuleForm>
          );
        })}
        <RuleForm onSave={(rule) => setRules([...rules, rule])} />
      </div>
      <datalist id="conditions">
        {templates.map((template) => (
          <option key={template} value={template} />
        ))}
      </datalist>
      <details>
        <summary>All conditions</summary>
        <ul class="conditions">
          {templates.map((template) => (
            <li key={template}>
              <code>{template.replaceAll("=", "")}</code>
            </li>
          ))}
        </ul>
        <p class="muted">
          A pattern is a glob such as blocks.0.*, or a kind: outputs, gradients, parameters, inputs, state.
        </p>
      </details>
      {rules.length > 0 ? (
        <Answered asked={hits} waiting="Checking each step">
          {(check) => <Hits check={check} />}
        </Answered>
      ) : (
        <Notice title="No watchpoints yet">
          <p>
            A watchpoint is checked on every recorded step. Its hits are listed here, and marked in the other views.
          </p>
          <div class="group">
            {EXAMPLES.map((rule) => (
              <button key={rule} onClick={() => setRules([rule])}>
                <code>{rule}</code>
              </button>
            ))}
          </div>
        </Notice>
      )}
    </div>
  );
}
