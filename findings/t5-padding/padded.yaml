# Two of the padded trainings, at the thesis's ceiling, for four times as long: does either start to write again?
name: t5-samsum-padded-longer
data: {name: samsum, limit: {validation: 10, test: 100}, validation_sample: by_seed}
model: {family: t5, pretrained: google-t5/t5-small, add_characters: false, clean_up_outputs: true}
optimizers:
  - {name: sgd 0.001, class: "torch.optim:SGD", fixed: {lr: 0.001}}
  - {name: adam 0.001, class: "torch.optim:Adam", fixed: {lr: 0.001}}
modes: [default]
train: {steps: 200, batch_size: 4, evals: 1, loss_on_padding: true}
metrics: [rouge1, rouge2]
generate: {max_new_tokens: 64}
