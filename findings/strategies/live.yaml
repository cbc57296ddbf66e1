# Every strategy live, on a seed that the curves do not have.
name: strategies-live
data: {name: multi30k-tokenized, source: de, target: en, limit: {characters: 60}}
model: {family: lstm, units: 64, layers: 1, encoder: uni, attention: scaled_luong, vocabulary: words, vocabulary_size: 2000, dropout: 0.1}
optimizers: [adam]
modes: [full]
strategies: [random, grid, tpe, hyperopt, asha, tpe_asha, successive_halving, hyperband, restart_halving]
seeds: [2]
train: {steps: 360, batch_size: 32, evals: 9}
search: {budget: 10, tune_weight_decay: false}
metrics: [bleu_tokenized]
