# The NMT study of Agnihotri 2019 on Multi30k German-English, sized for two cores.
name: nmt-multi30k
data: {name: multi30k-tokenized, source: de, target: en, limit: {validation: 300}, validation_sample: by_seed}
model: {family: lstm, units: 96, layers: 2, dropout: 0.2, vocabulary: words, vocabulary_size: 3000}
optimizers:
  - name: sgd
    space: {lr: {log: [0.1, 2]}}
    sweep: {lr: {linear: [0.25, 1]}, points: 4}
  - name: adam
    fixed: {beta1: 0.9, beta2: 0.999, eps: 1e-8}
    space: {lr: {log: [1e-3, 2e-2]}}
    sweep: {lr: {linear: [2.5e-3, 1e-2]}, points: 4}
modes: [full]
strategies: [restart_halving, random, successive_halving, hyperband]
seeds: [6]  # its first 8 draws hold every choice. Those of seed 1 have no beam search
train: {steps: 1200, batch_size: 48, evals: 4}
search:
  joint: true
  budget: 6  # for restart_halving: 8 configurations at 300 steps, 4 at 600 and 2 at 1,200
  eta: 2
  objective: bleu_tokenized
  test_trials: true
  tune_weight_decay: false
  space:
    model.attention: {choice: [luong, scaled_luong, bahdanau, normed_bahdanau]}
    model.architecture: {choice: [standard, gnmt, gnmt_v2]}
    model.encoder: {choice: [uni, bi, gnmt]}
    generate.method: {choice: [sample, greedy, beam]}
metrics: [bleu_tokenized]
generate: {beam_width: 10}
