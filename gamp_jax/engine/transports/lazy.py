"""The lazy transport: a Gaussian matrix drawn only along the directions that are asked for.

It is exact in law at finite size, by Gaussian conditioning (Y. M. Lu, "Householder Dice", IEEE
Transactions on Information Theory, 2021). T steps cost T²(n + d) and hold T(n + d) numbers.
"""

from jaxtyping import Array

from gamp_jax.engine.transports.basis import Basis
from gamp_jax.engine.transports.gaussian import AbstractGaussian, Memory, by_column
from gamp_jax.engine.vertex import Edge, reverse
from gamp_jax.numerics import contract


class Lazy(AbstractGaussian):
    def send(self, memory: Memory, edge: Edge, message: Array, echo: Array) -> tuple[Array, Memory]:
        source, target = (self.instance.rows[vertex] for vertex in edge)
        is_loop = edge == reverse(edge)

        def query(basis: Basis, vector: Array) -> tuple[Basis, Array]:
            coordinates, direction = basis.decompose(vector, source)
            opposite = basis if is_loop else memory[reverse(edge)]
            # Along the directions that the transpose has met, the response is settled already.
            settled = source.project(opposite.responses, direction)
            settled = settled * (source.count / target.count) ** 0.5
            noise = basis.next_noise()
            correction = settled - target.project(opposite.directions, noise)
            response = noise + contract(correction, opposite.directions)
            if is_loop:  # A symmetric matrix has twice the variance on its diagonal.
                response += (2**0.5 - 1) * source.gram(direction, noise) * direction
            basis = basis.append(direction, response)
            return basis, contract(coordinates, basis.responses)

        response, basis = by_column(query, memory[edge], message)
        return self.field(edge, message, response) - echo, memory | {edge: basis}
