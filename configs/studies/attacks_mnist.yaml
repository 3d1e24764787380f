# Every multiple attack on MNIST with no defense: 50 clean rounds, then the attack until it holds.
base: mnist
settings: {defense_type: none, frequency_of_the_test: 2}
pretrain: {attack_type: none, comm_round: 50, frequency_of_the_test: 5}
grid:
  attack_type:
    - {attack_type: blended, comm_round: 38}
    - {attack_type: reflect, comm_round: 28}
    - {attack_type: clean_label, comm_round: 30}
    - {attack_type: dba, comm_round: 30}
    - {attack_type: neurotoxin, comm_round: 30}
    - {attack_type: a3fl, comm_round: 20}
    - {attack_type: f3ba, comm_round: 38}
    - {attack_type: chameleon, comm_round: 22}
    - {attack_type: pgd, comm_round: 26}
    - {attack_type: iba, comm_round: 10}
