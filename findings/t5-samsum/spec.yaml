# The optimizer study's five optimizers in three modes, with T5-small on SAMSum's short dialogues.
name: t5-samsum
data: {name: samsum, overlap: remove, limit: {characters: 200, validation: 48, test: 64}}
model: {family: t5, pretrained: google-t5/t5-small}
optimizers: [sgd, sgdm, adam, adamw, nadam]
modes: [default, basic, full]
seeds: auto
train: {steps: 12, batch_size: 8, evals: 2}
search: {budget: 9, tune_weight_decay: false, min_seeds: 8, max_seeds: 10}
metrics: [loss]
report: {study: poulos_2024, margin: 0.03}
