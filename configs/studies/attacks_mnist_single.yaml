# Every single attack on MNIST with no defense: 50 clean rounds, then the scaled shot.
base: mnist
settings: {defense_type: none, attack_schedule: single, comm_round: 1}
pretrain: {attack_type: none, attack_schedule: multiple, comm_round: 50}
grid:
  attack_type:
    - badnets
    - blended
    - reflect
    - clean_label
    - {attack_type: dba, comm_round: 4}
    - neurotoxin
    - model_replacement
    - constrain_and_scale
    - none
