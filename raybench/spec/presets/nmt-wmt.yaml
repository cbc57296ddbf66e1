# The NMT study of Agnihotri 2019 on WMT German-English, with GNMT models. It needs many GPUs.
name: nmt-wmt
data: {name: wmt16, source: de, target: en}
# The sizes are those of the TensorFlow NMT tutorial, on whose models the study was built.
model:
  family: lstm
  units: 1024
  layers: 4
  encoder: gnmt
  attention: normed_bahdanau
  architecture: gnmt_v2
  vocabulary: subwords
  vocabulary_size: 32000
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
train: {steps: 122000, batch_size: 128, evals: 8, schedule: luong10}
search:
  joint: true
  budget: 6  # for restart_halving: 8 configurations at 30,500 steps, 4 at 61,000 and 2 at 122,000
  eta: 2
  objective: bleu
  test_trials: true
  tune_weight_decay: false
  space:
    model.attention: {choice: [luong, scaled_luong, bahdanau, normed_bahdanau]}
    model.architecture: {choice: [gnmt, gnmt_v2]}
    generate.method: {choice: [sample, greedy, beam]}
metrics: [bleu]
generate: {beam_width: 10, length_penalty: 1}
