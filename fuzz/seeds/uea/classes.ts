# synthetic
@problemName toy
@classLabel true up down
@data
1,2,3:0,?,1:up
3,2:1.5,NaN,0:down
