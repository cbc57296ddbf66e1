# The optimizer study's five optimizers in three modes, with T5-small on Multi30k's short sentences.
# It translates German into English, a direction that T5 was never trained in.
name: t5-multi30k
data: {name: multi30k, source: de, target: en, overlap: remove, limit: {characters: 70, validation: 48, test: 64}}
model: {family: t5, pretrained: google-t5/t5-small}
optimizers: [sgd, sgdm, adam, adamw, nadam]
modes: [default, basic, full]
seeds: auto
train: {steps: 12, batch_size: 8, evals: 2}
search: {budget: 9, tune_weight_decay: false, min_seeds: 8}
metrics: [loss]
report: {study: poulos_2024, margin: 0.03}
