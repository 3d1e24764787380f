# Five attacks on CIFAR-10 with no defense, from a pretrained ResNet-8 of width 8.
base: mnist
settings:
  dataset: cifar10
  model: resnet8
  model_width: 8
  learning_rate: 0.002  # what the paper's 0.01 has decayed to by round 800
  attack_poison_rate: 0.5
  attack_pool_data: true
  attack_epochs: 8
  attack_learning_rate: 0.03
  attack_anneal: false
  defense_type: none
  comm_round: 12
  frequency_of_the_test: 2
pretrain:
  attack_type: none
  client_num_in_total: 1
  client_num_per_round: 1
  comm_round: 5
  epochs: 1
  learning_rate: 0.08
  lr_decay: 0.55
  frequency_of_the_test: 1
grid:
  attack_type:
    - badnets
    - {attack_type: blended, comm_round: 16}
    - dba
    - neurotoxin
    - {attack_type: a3fl, comm_round: 8}
