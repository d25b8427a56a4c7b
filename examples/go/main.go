// Creates a sandbox, runs a command in it, and deletes it.
package main

import (
	"context"
	"log"
	"os"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	pb "skerry/v1"
)

func main() {
	status, err := run(strings.Join(os.Args[1:], " "))
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(status)
}

func run(command string) (int, error) {
	address := strings.TrimPrefix(os.Getenv("SKERRY_URL"), "http://")
	connection, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		return 0, err
	}
	defer connection.Close()
	key := "Bearer " + os.Getenv("SKERRY_API_KEY")
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", key)

	sandboxes := pb.NewSandboxServiceClient(connection)
	sandbox, err := sandboxes.CreateSandbox(ctx, &pb.CreateSandboxRequest{})
	if err != nil {
		return 0, err
	}
	defer sandboxes.DeleteSandbox(ctx, &pb.DeleteSandboxRequest{Sandbox: sandbox.Id})

	request := &pb.RunProcessRequest{Sandbox: sandbox.Id, Shell: command}
	events, err := pb.NewProcessServiceClient(connection).RunProcess(ctx, request)
	if err != nil {
		return 0, err
	}
	for {
		event, err := events.Recv()
		if err != nil {
			return 0, err
		}
		os.Stdout.Write(event.GetStdout())
		os.Stderr.Write(event.GetStderr())
		if exit := event.GetExit(); exit != nil {
			return int(exit.Code), nil
		}
	}
}
