#!/usr/bin/env bash
# Records the float16 trainer, then finds what ruined it. Usage: examples/demo.sh BIN_DIRECTORY [TRACE]
set -euo pipefail
readonly bin=$1
# Recording into an existing trace would add an attempt to it, so each demo gets a new one.
trace=${2:-build/demo}
for ((n = 2; ; ++n)); do
  [[ -e $trace ]] || break
  trace=${2:-build/demo}-$n
done

# Shows a command and runs it. Status 1 means findings, which is what we are after.
steptape() {
  printf '\n$ steptape'
  for word in "$@"; do
    if [[ $word =~ ^[A-Za-z0-9_./-]+$ ]]; then printf ' %s' "$word"; else printf " '%s'" "$word"; fi
  done
  printf '\n'
  "$bin/steptape" "$@" || (($? == 1))
}

printf '\n==> Training a float16 classifier on two streams, and recording it to %s\n' "$trace"
"$bin/fp16_trainer" "$trace"

printf '\n==> It learned, and then the loss turned NaN. Which op overflowed first?\n'
steptape check "$trace" --watch overflow --max-hits 3

first=$("$bin/steptape" check "$trace" --watch overflow --max-hits 1 --json || true)
[[ $first =~ \"hits\":\[\{\"step\":([0-9]+),.*\"tensor\":\"([a-z0-9]+)/ ]]
readonly step=${BASH_REMATCH[1]} worker=${BASH_REMATCH[2]}

printf '\n==> float16 ends at 65504, which is exp(11.09). The input of that op had been growing towards it:\n'
steptape show "$trace" "$worker/logits" --steps "every 50|$((step - 1))-$step"

cat <<EOF

==> The fix is to subtract each row's largest logit before the exp. Next, try:

  $bin/steptape ls $trace --step $step
  $bin/steptape show $trace $worker/exp --step $step
  $bin/steptape check $trace --watch 'max_gt(param=10) on */logits'
  $bin/steptape debug $trace -e 'watch overflow' -e continue   # then help, or reverse-step
  $bin/steptape replay $trace --connect localhost:50051   # to MindInsight: docs/debugger.md
  ./run build && .venv/bin/python examples/torch_training.py build/torch-demo
EOF
