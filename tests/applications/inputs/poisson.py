"""Solves Poisson's equation on a small grid with PETSc: by conjugate gradients, and with algebraic multigrid."""

from petsc4py import PETSc

SIZE = 12

grid = PETSc.DMDA().create([SIZE, SIZE], stencil_width=1)
matrix = grid.createMatrix()
row, column = PETSc.Mat.Stencil(), PETSc.Mat.Stencil()
(x_start, x_end), (y_start, y_end) = grid.getRanges()
for x in range(x_start, x_end):
    for y in range(y_start, y_end):
        row.index = (x, y)
        for near in ((x, y), (x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)):
            if min(near) >= 0 and max(near) < SIZE:
                column.index = near
                matrix.setValueStencil(row, column, 4 if near == (x, y) else -1)
matrix.assemble()
solution, load = matrix.createVecs()
load.set(1)

for preconditioner in ("bjacobi", "gamg"):
    solver = PETSc.KSP().create()
    solver.setType("cg")
    solver.getPC().setType(preconditioner)
    solver.setOperators(matrix)
    solver.solve(load, solution)
    assert solver.is_converged
    PETSc.Sys.Print(f"{preconditioner}: {solver.getIterationNumber()} iterations, norm {solution.norm():.10g}")
    solver.destroy()
