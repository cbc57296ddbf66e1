# T5-small on SAMSum, with each optimizer at three rates. One of them is the thesis's ceiling, 0.001.
name: t5-samsum-masked
data: {name: samsum, limit: {validation: 10, test: 100}, validation_sample: by_seed}
model: {family: t5, pretrained: google-t5/t5-small, add_characters: false, clean_up_outputs: true}
# An entry for each rate, so that each is tested.
optimizers:
  - {name: sgd 0.001, class: "torch.optim:SGD", fixed: {lr: 0.001}}
  - {name: sgd 0.01, class: "torch.optim:SGD", fixed: {lr: 0.01}}
  - {name: sgd 0.1, class: "torch.optim:SGD", fixed: {lr: 0.1}}
  - {name: sgdm 0.001, class: "torch.optim:SGD", fixed: {lr: 0.001, momentum: 0.9}}
  - {name: sgdm 0.01, class: "torch.optim:SGD", fixed: {lr: 0.01, momentum: 0.9}}
  - {name: sgdm 0.1, class: "torch.optim:SGD", fixed: {lr: 0.1, momentum: 0.9}}
  - {name: adam 0.0001, class: "torch.optim:Adam", fixed: {lr: 0.0001}}
  - {name: adam 0.001, class: "torch.optim:Adam", fixed: {lr: 0.001}}
  - {name: adam 0.01, class: "torch.optim:Adam", fixed: {lr: 0.01}}
modes: [default]
train: {steps: 50, batch_size: 4, evals: 1}
metrics: [rouge1, rouge2]
generate: {max_new_tokens: 64}
