# The NMT study of Agnihotri 2019 on IWSLT'15 Vietnamese-English. It needs GPUs.
name: nmt-iwslt15
data: {name: iwslt15, source: vi, target: en}
# The sizes are those of the TensorFlow NMT tutorial, on whose models the study was built.
model: {family: lstm, units: 512, layers: 2, dropout: 0.2, vocabulary: words, vocabulary_size: 17000}
optimizers:
  - name: sgd
    space: {lr: {log: [0.1, 2]}}
    sweep: {lr: {linear: [0.1, 1]}, points: 10}
  - name: adam
    fixed: {beta1: 0.9, beta2: 0.999, eps: 1e-8}
    space: {lr: {log: [1e-4, 1e-2]}}
    sweep: {lr: {linear: [3e-4, 3e-3]}, points: 10}
modes: [full]
strategies: [restart_halving, random, successive_halving, hyperband]
seeds: [6]  # its first 8 draws hold every choice. Those of seed 1 have no beam search
train: {steps: 24000, batch_size: 128, evals: 8}
search:
  joint: true
  budget: 6  # for restart_halving: 8 configurations at 6,000 steps, 4 at 12,000 and 2 at 24,000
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
