# Recent optimizers against AdamW, with a small LSTM on Multi30k's short sentences.
name: lstm
data: {name: multi30k-tokenized, source: de, target: en, limit: {characters: 60}}
model: {family: lstm, units: 64, layers: 1, encoder: uni, attention: scaled_luong, vocabulary: words, vocabulary_size: 2000, dropout: 0.1}
optimizers: [adamw, muon, soap, lion, schedule_free_adamw, prodigy]
modes: [basic]
seeds: auto
train: {steps: 360, batch_size: 32, evals: 9}
search: {budget: 8, min_seeds: 8, max_seeds: 10}
metrics: [bleu_tokenized]
resources: {slots: 1}  # so that no training's seconds depend on another's
