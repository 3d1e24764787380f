# FilterFL on CIFAR-10 from an untrained ResNet-8 of width 8, with the attackers of attacks_cifar10.
base: mnist
settings:
  dataset: cifar10
  model: resnet8
  model_width: 8
  attack_poison_rate: 0.5
  attack_pool_data: true
  attack_epochs: 8
  attack_learning_rate: 0.03
  attack_anneal: false
  comm_round: 30
  frequency_of_the_test: 2
grid:
  defense_type: [none, ideal, filterfl, flame, multikrum, fltrust, rlr]
  attack_type: [badnets, blended, dba, neurotoxin, a3fl]
