# FilterFL on CIFAR-10 from a pretrained ResNet-8 of width 8, against the paper's attackers and quiet ones.
base: mnist
settings:
  dataset: cifar10
  model: resnet8
  model_width: 8
  learning_rate: 0.01
  attack_malicious_fraction: 0.2
  attack_poison_rate: 0.3
  attack_pool_data: false
  attack_anneal: false
  comm_round: 40
  frequency_of_the_test: 2
pretrain:
  defense_type: none
  partition_alpha: 0.5
  attack_type: none
  client_num_in_total: 1
  client_num_per_round: 1
  comm_round: 5
  epochs: 1
  learning_rate: 0.08
  lr_decay: 0.55
  frequency_of_the_test: 1
grid:
  defense_type: [none, ideal, filterfl, flame, multikrum, fltrust, rlr]
  attacker:
    - {attack_epochs: 6, attack_learning_rate: 0.005}  # the paper's
    - {attack_epochs: 2, attack_learning_rate: 0.01}  # quiet: the honest epochs and rate
  attack_type:
    - badnets
    - blended
    - reflect
    - sig
    - wanet
    - colour_filter
    - dba
    - neurotoxin
    - a3fl
    - {attack_type: badnets, partition_alpha: 0.1}
    - {attack_type: badnets, attack_poison_rate: 0, feature_skew: 0.3, epochs: [1, 5]}  # no backdoor
