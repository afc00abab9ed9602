import "uplot/dist/uPlot.min.css";
import "./theme.css";
import "./base.css";
import "./parts/controls.css";
import "./frame.css";
import "./parts/states.css";
import "./parts/marks.css";
import "./time/time.css";
import "./step/step.css";
import "./tensor/tensor.css";
import "./analysis/analysis.css";
import "./compare/compare.css";

import { render, type JSX } from "preact";
import { useEffect } from "preact/hooks";
import { DiffView } from "./analysis/DiffView";
import { WatchView } from "./analysis/WatchView";
import { WhyView } from "./analysis/WhyView";
import type { Run } from "./answers";
import { useAsked, type Failure } from "./ask";
import { CompareView } from "./compare/CompareView";
import { useExecution, type Execution } from "./compare/execution";
import { sentence } from "./format";
import { Header, TITLES } from "./Header";
import { Overview } from "./overview/Overview";
import { Failed, Waiting } from "./parts/states";
import { useRoute, type Parameters, type Route, type View } from "./route";
import { useRun } from "./run";
import { SessionContext } from "./session";
import { StepView } from "./step/StepView";
import { TensorView } from "./tensor/TensorView";
import { applyTheme, useTheme } from "./theme";

const PAGES: Record<View, () => JSX.Element> = {
  overview: Overview,
  step: StepView,
  tensor: TensorView,
  why: WhyView,
  watch: WatchView,
  diff: DiffView,
  compare: CompareView,
};

function Viewer(props: {
  route: Route;
  run: Run;
  which: Parameters;
  execution: Execution;
  lost?: Failure;
}): JSX.Element {
  const { route, run, which, execution } = props;
  const [theme, toggleTheme] = useTheme();
  const rules = route.parameters.getAll("watch");
  const allRanks = { ...which, rank: null };
  const findings = useAsked("check", allRanks, run.version);
  const hits = useAsked("check", rules.length > 0 ? { ...allRanks, watch: rules } : null, run.version);
  // A run that is read as one attempt lists no others.
  const all = useAsked("run", which.attempt ? { ...which, attempt: null } : null, "").data ?? run;
  const Page = PAGES[route.view];
  useEffect(() => {
    document.title = `${TITLES[route.view]} · Steptape`;
    scrollTo(0, 0);
  }, [route.view]);
  return (
    <SessionContext.Provider
      value={{ run, parameters: route.parameters, which, rules, findings, hits, execution, theme }}
    >
      <Header view={route.view} attempts={all.attempts} onToggleTheme={toggleTheme} />
      {props.lost && (
        <p class="banner" role="alert">
          {sentence(props.lost.message)}
        </p>
      )}
      <main>
        <Page />
      </main>
    </SessionContext.Provider>
  );
}

function App(): JSX.Element {
  const route = useRoute();
  const which = Object.fromEntries(["other", "rank", "attempt"].map((key) => [key, route.parameters.get(key)]));
  const { run, failure } = useRun(which);
  const execution = useExecution();
  if (run) return <Viewer route={route} run={run} which={which} execution={execution} lost={failure} />;
  return (
    <main class="page narrow">
      {failure ? <Failed failure={failure} /> : <Waiting text="Opening the trace" />}
      {failure && <a href="#/overview">Back to the overview</a>}
    </main>
  );
}

applyTheme();
render(<App />, document.body.appendChild(document.createElement("div")));
