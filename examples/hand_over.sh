#!/bin/sh
# Tune a model, create the winner in your running Ollama, and check it there.
#   examples/hand_over.sh MODEL NEW_NAME [options of tune]
set -eu
model=$1 name=$2
shift 2
snippet=$(dirname "$0")/snippet.txt
lead="Explain the following code:"

tune --model "$model" --prompt "$lead" --prompt-file "$snippet" --no-server-changes "$@"
tune apply --name "$name"
tune report -o report.html
tune verify --prompt "$lead" --host "${OLLAMA_HOST:-localhost:11434}" --name "$name"
