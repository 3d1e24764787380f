# Every multiple attack on MNIST with no defense: 50 clean rounds, then 30 under attack.
base: mnist
settings: {defense_type: none, comm_round: 30, frequency_of_the_test: 2}
pretrain: {attack_type: none, comm_round: 50, frequency_of_the_test: 5}
grid:
  attack_type:
    [blended, dba, neurotoxin, a3fl, reflect, clean_label, f3ba, pgd, chameleon, iba, badnets, none]
