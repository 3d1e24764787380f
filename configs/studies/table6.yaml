# Table 6 of the paper: FilterFL against eight attacks on five data sets.
grid:
  base: [{base: mnist, filterfl_paper_rho: 0.3}, cifar10, cifar100, gtsrb, tiny_imagenet]
  attack_type:
    - badnets
    - {attack_type: badnets, attack_schedule: single}
    - blended
    - {attack_type: blended, attack_schedule: single}
    - reflect
    - {attack_type: reflect, attack_schedule: single}
    - clean_label
    - {attack_type: clean_label, attack_schedule: single}
    - dba
    - {attack_type: dba, attack_schedule: single}
    - neurotoxin
    - {attack_type: neurotoxin, attack_schedule: single}
    - a3fl
    - f3ba
  defense_type: [none, filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 40}
  grid: {random_seed: 0, base: [{base: mnist, filterfl_paper_rho: 0.3}]}
