"""The exact solver. Every support vector machine here is a `Problem` of one form:

    minimise    ½ aᵀKa − yᵀa + ε‖a‖₁ + ½ Σ ridge_i·a_i²
    subject to  lower ≤ a ≤ upper,  with the sum of a over each group fixed

Sequential minimal optimisation (`smo`) solves it on a working set, `decomposition` chooses the working
sets, and `batch` takes many problems on one kernel matrix through a single compiled program.
On a GPU, `working_set` chooses between the fused form of `smo` and `descent`. `solver` is the way in.
"""
