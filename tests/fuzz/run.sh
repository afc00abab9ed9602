#!/usr/bin/env bash
# run.sh BIN WORK SECONDS [TARGET...]: runs each fuzzer for that long. WORK keeps the corpus, and any input that fails.
set -euo pipefail
readonly bin=$1 work=$2 seconds=$3
shift 3
(($#)) || set -- reader sealed_reader rerun rules foreign
here=$(dirname "$0")

for target in "$@"; do
  corpus=$work/$target
  mkdir -p "$corpus"
  if [[ $target == rules ]]; then
    split --lines 1 "$here/rules.txt" "$corpus/seed-"
  elif [[ $target == foreign ]]; then
    PYTHONPATH=$here/.. "${PYTHON:-python3}" "$here/foreign_seeds.py" "$corpus"
  elif [[ $target == rerun ]]; then
    for trace in "$here"/../golden/*/rerunnable.tape; do
      seed=$corpus/$(basename "$(dirname "$trace")")
      cp "$trace" "$seed.tape"
      "$bin/fuzz_seeds" "$trace" "$seed.recipe"
    done
  else
    for trace in "$here"/../golden/*/{mixed,ring,rerunnable.tape} "$here"/../golden/*/endings; do
      rm -rf "$corpus.copy"
      "$bin/fuzz_seeds" "$trace" "$corpus.copy" "$corpus/$(basename "$(dirname "$trace")")-$(basename "$trace")"
    done
  fi
  "$bin/fuzz_$target" "$corpus" -seed=1 -max_total_time="$seconds" -timeout=20 -rss_limit_mb=3072 \
    -artifact_prefix="$work/$target-" 2>"$work/$target.log" || { tail -n 60 "$work/$target.log" && exit 1; }
  echo "$target: $(tail -n 1 "$work/$target.log")"
done
