# A steelyard card. Copy it, point it at your own files, and run:  steelyard fit CARD -o DIR
# Paths are relative to this file. Flags override the card.

source:                       # the sample that gets the weights
  files: [simulation.parquet] # Parquet, ROOT, CSV or TSV; globs such as mc/*.root work
  weight: weight              # a column, or an expression such as weight * pileup_weight
target:                       # the sample that it should look like
  files: [data.parquet]

# tree: Events                # for ROOT files with several trees
# cut: (pt > 25) & (abs(eta) < 2.4)

z: [pt, eta, npv]             # conditioning variables; leave them out for one stage
x: [r9, width, iso]           # the variables to correct at each z
# spectators: [mass]          # judged in the report, but not trained on
# keep: [run, event]          # copied into weights.parquet
# missing: [-999]             # numbers that stand for "absent"

kind: joint                   # joint matches z and x; conditional corrects x only; marginal, z only
strategy: amortized           # Stage 2 trains on Stage 1's weights (Type I); or non-amortized (Type II)

stage1:
  classifier: default         # default, fast, histogram, logistic, boosting, network, xgboost or lightgbm
stage2:
  classifier: default
  # parameters: {effort: fast}
  # max_factor: 100           # a cap on this stage alone

max_ratio: auto               # the cap on the whole ratio: auto, none or a number
normalize: source             # the weights keep the source's yield; or target, or none
replicas: auto                # for uncertainty bands: auto or a number
seed: 0
