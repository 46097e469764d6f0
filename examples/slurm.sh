#!/bin/sh
# Eight workers on one study: sbatch examples/slurm.sh MODEL PROMPT_FILE
# It needs the postgres extra, STORAGE=postgresql://USER@HOST/DATABASE, and ~/.pgpass.
# Submitting it again goes on with the study, for example after the time limit.
#SBATCH --array=1-8
#SBATCH --gpus=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=256G
#SBATCH --time=12:00:00
set -eu
exec tune --model "$1" --prompt-file "$2" --storage "$STORAGE" --study "${STUDY:-cluster}" \
    --trials "${TRIALS:-200}" --no-pull
